"""Names the files that look like labels and are not used, and the formats that are not read."""

import re
from collections import defaultdict
from pathlib import Path

from accel_detr.labels.text_files import start_of

#: What the start of a label file must have, by its suffix.
_SIGNS = {
    ".txt": r"\S",
    ".names": r"\S",
    ".labels": r"\S",
    ".data": r"=",
    ".pbtxt": r"item",
    ".xml": r"(?i)<annotation",
    ".json": r'"(annotations?|categories|images|shapes|bbox|boxes|regions|objects)"',
    ".jsonl": r'"(annotations?|objects|bbox|boxes|bounding-box)"',
    ".yaml": r"(?im)^\W*(names|nc)\W*:",
    ".yml": r"(?im)^\W*(names|nc)\W*:",
    ".csv": r"(?i)x_?min|bbox|objects|bounding",
    ".parquet": "",
    ".tfrecord": "",
    ".record": "",
}
_ABOUT_THE_SET = re.compile(r"(?i)readme|licen[cs]e|copying|requirements|label_report|report\.json")
#: Each with its ending, what its start must have, and what to do in its place.
_UNREAD_FORMATS = (
    ("CVAT's own XML", ".xml", r"<annotations[\s>]", "In CVAT, export as COCO 1.0"),
    ("LabelMe's JSON", ".json", r'"shapes"|"imagePath"', "Convert it to COCO, as with labelme2coco"),
    ("CreateML's JSON", ".json", r'(?s)"annotations".*"coordinates"', "Export as COCO"),
    ("Label Studio's own JSON", ".json", r'"rectanglelabels"|"original_width"', "In Label Studio, export as COCO"),
    ("VIA's JSON", ".json", r'"shape_attributes"', "In VIA, export as COCO"),
    ("a table in CSV", ".csv", _SIGNS[".csv"], "Export as COCO, or for a Hugging Face folder as metadata.jsonl"),
    ("TFRecord", ".tfrecord", "", "Export as COCO"),
    ("an archive", ".zip", "", "Unpack it, and pass the folder"),
    ("an archive", ".tar", "", "Unpack it, and pass the folder"),
    ("an archive", ".gz", "", "Unpack it, and pass the folder"),
)
_FILES_TRIED, _KINDS_SHOWN = 5, 4


def remarks_on(root: Path, unused: list[Path]) -> list[str]:
    """Return a remark on those of these files that look like labels, a split or a list of classes."""
    kinds = []
    for group in _groups(unused):
        example = next(filter(_looks_like_labels, group[:_FILES_TRIED]), None)
        if example:
            others = f" and {len(group) - 1} more beside it" if len(group) > 1 else ""
            kinds.append(f"{example.relative_to(root)}{others}")
    if len(kinds) > _KINDS_SHOWN:
        kinds[_KINDS_SHOWN:] = [f"{len(kinds) - _KINDS_SHOWN} more such groups"]
    return [f"{root} has files that look like labels, and are not used: {', '.join(kinds)}"] if kinds else []


def _groups(files: list[Path]) -> list[list[Path]]:
    """Return the files that could be labels, by their folder and ending."""
    groups = defaultdict(list)
    for file in files:
        if file.suffix.lower() in _SIGNS and not _ABOUT_THE_SET.match(file.name):
            groups[file.parent, file.suffix.lower()].append(file)
    return list(groups.values())


def _looks_like_labels(file: Path) -> bool:
    return bool(re.search(_SIGNS[file.suffix.lower()], start_of(file)))


def unread_format(file: Path) -> str | None:
    """Return a message if the file is in a known format that is not read."""
    for title, suffix, sign, fix in _UNREAD_FORMATS:
        if file.suffix.lower() == suffix and re.search(sign, start_of(file)):
            return f"{file} is {title}, which is not read. {fix}."
    return None


def why_unreadable(root: Path, files: list[Path]) -> str:
    """Return the message for a folder that has no labels in any of our formats."""
    groups = _groups(files)
    archives = [file for file in files if file.suffix.lower() in (".zip", ".tar", ".gz")]
    for file in [*(file for group in groups for file in group[:_FILES_TRIED]), *archives[:1]]:
        if message := unread_format(file):
            return message
    remarks = "".join(f" {remark}." for remark in remarks_on(root, files))
    return (
        f"Cannot find labels in {root}; it has no COCO file. Expected annotations/instances_train.json or "
        "train/_annotations.coco.json; name another with --annotations. YOLO labels need a data.yaml or classes.txt, "
        f"and Pascal VOC's are .xml files.{remarks}"
    )
