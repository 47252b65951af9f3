"""The same labels in each format, as other tools write them."""

import numpy as np

from tests.support.photos import photo, write_json

CLASSES = ["cat", "potted plant", "猫"]


def random_labels(seed=0, count=4):
    """File stem -> the image's size, and each object's class and corners. The first image is background."""
    draw, labels = np.random.default_rng(seed), {}
    for index in range(count):
        size = [(96, 64), (60, 90), (120, 50)][index % 3]
        corners = draw.integers(0, 20, (3 if index else 0, 2))
        boxes = np.hstack([corners, corners + draw.integers(8, 30, corners.shape)]).tolist()
        labels[f"p{seed}-{index}"] = size, list(zip(CLASSES, boxes, strict=False))
    return labels


def as_read(dataset):
    """In the form of `random_labels`."""
    return {
        image.path.rpartition("/")[2].rpartition(".")[0]: (
            image.size,
            [(dataset.classes[note.category], [round(x, 2) for x in note.box]) for note in image.annotations],
        )
        for image in dataset.images
    }


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def write_images(folder, labels):
    folder.mkdir(parents=True, exist_ok=True)
    for stem, (size, _) in labels.items():
        photo(*size, list(stem.encode())).save(folder / f"{stem}.png")


def write_yolo(images, folder, labels):
    write_images(images, labels)
    for stem, ((w, h), objects) in labels.items():
        lines = (
            f"{CLASSES.index(name)} {(a + c) / 2 / w:.6f} {(b + d) / 2 / h:.6f} {(c - a) / w:.6f} {(d - b) / h:.6f}\n"
            for name, (a, b, c, d) in objects
        )
        write(folder / f"{stem}.txt", "".join(lines))


def voc_object(name, box, more=""):
    sides = "".join(f"<{side}>{x}</{side}>" for side, x in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    return f"<object><name>{name}</name>{more}<bndbox>{sides}</bndbox></object>\n"


def voc_document(filename, size, objects):
    head = f"<filename>{filename}</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n{head}\n{''.join(objects)}</annotation>\n"


def write_voc(images, folder, labels):
    write_images(images, labels)
    for stem, (size, objects) in labels.items():
        write(folder / f"{stem}.xml", voc_document(f"{stem}.png", size, (voc_object(*one) for one in objects)))


def write_coco(folder, labels):
    write_images(folder, labels)
    notes = [
        {"image_id": index, "category_id": CLASSES.index(name) + 1, "bbox": [a, b, c - a, d - b]}
        for index, (_, objects) in enumerate(labels.values())
        for name, (a, b, c, d) in objects
    ]
    document = {
        "images": [{"id": index, "file_name": f"{stem}.png"} for index, stem in enumerate(labels)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES, 1)],
        "annotations": [note | {"id": number} for number, note in enumerate(notes, 1)],
    }
    return write_json(folder / "_annotations.coco.json", document)


def as_table(scratch, labels, convert=lambda box, size: box):
    """A Hugging Face data set, with a list for each field of the objects."""
    import datasets

    write_images(scratch, labels)
    fields = {
        "bbox": datasets.List(datasets.List(datasets.Value("float64"))),
        "category": datasets.List(datasets.ClassLabel(names=CLASSES)),
    }
    columns = {
        "image": [{"path": f"{stem}.png", "bytes": (scratch / f"{stem}.png").read_bytes()} for stem in labels],
        "objects": [
            {"bbox": [convert(box, size) for _, box in objects], "category": [CLASSES.index(n) for n, _ in objects]}
            for size, objects in labels.values()
        ],
    }
    return datasets.Dataset.from_dict(columns, datasets.Features({"image": datasets.Image(), "objects": fields}))
