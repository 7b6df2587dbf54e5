"""Backbones, the non-local block, Counterfactual-CAM, and the files that hold their weights."""
