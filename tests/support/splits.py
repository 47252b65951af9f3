from accel_detr.labels.dataset import refuse


def read_split(part, on_fault=refuse):
    return part.read(on_fault)
