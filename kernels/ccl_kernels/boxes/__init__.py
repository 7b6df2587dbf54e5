"""From small activation maps to score maps, boxes and IoUs, by the contour rule of wsolevaluation."""

from ccl_kernels.boxes.ops import MAX_SIDE, BestIoU, Interpolation, best_iou, cam_boxes, score_maps

__all__ = ["MAX_SIDE", "BestIoU", "Interpolation", "best_iou", "cam_boxes", "score_maps"]
