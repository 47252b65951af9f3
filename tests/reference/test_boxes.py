import torch
from torch.testing import assert_close
from torchvision.ops import box_convert, box_iou, generalized_box_iou

from accel_detr.reference.boxes import overlaps


def test_equals_torchvision():
    first, second = torch.rand(40, 4), torch.rand(30, 4)
    as_corners = [box_convert(boxes, "cxcywh", "xyxy") for boxes in (first, second)]
    assert_close(overlaps(first[:, None], second[None]), (box_iou(*as_corners), generalized_box_iou(*as_corners)))


def test_boxes_without_area_give_finite_values_and_gradients():
    point = torch.tensor([0.5, 0.5, 0.0, 0.0], requires_grad=True)
    iou, giou = overlaps(point, point.detach())
    assert iou == giou == 0
    assert torch.autograd.grad(giou, point)[0].isfinite().all()
