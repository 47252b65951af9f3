"""A tokenizer of a few words."""

import transformers

WORDS = {
    "[PAD]": 0,
    "[UNK]": 3,
    "[CLS]": 101,
    "[SEP]": 102,
    ".": 1012,
    "a": 5,
    "red": 6,
    "cat": 7,
    "dog": 8,
    "detect": 9,
}


def tokenizer(tmp_path, words=WORDS):
    by_id = {number: word for word, number in words.items()}
    (tmp_path / "vocab.txt").write_text("\n".join(by_id.get(n, f"[unused{n}]") for n in range(max(by_id) + 1)))
    return transformers.BertTokenizerFast.from_pretrained(tmp_path)
