"""DistAS: naming an album's event and ranking its photos, with counterfactual attention supervision."""
