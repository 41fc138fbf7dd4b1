"""Loaders of tokenizer output whose states are kept in `formats/prepadded-2.json`.

Never change one. Run as a script, it prints samples of the present state format.
"""

import json

from saved_loaders import TEXTS, generate_samples, make_text_factory


def pad_text(text, mask_dtype=int, pad_ids=(0,), **columns):
    """Returns `text` padded to 26 tokens with a cycle of `pad_ids`, and further `columns`."""
    padding = [pad_ids[index % len(pad_ids)] for index in range(26 - len(text))]
    mask = [mask_dtype(index < len(text)) for index in range(26)]
    return {"input_ids": text + padding, "attention_mask": mask, **columns}


DATASETS = {
    "float mask": [pad_text(text, float) for text in TEXTS],
    "many pad ids": [pad_text(text, pad_ids=(97, 98, 99)) for text in TEXTS],
    "two pad ids": [pad_text(text, pad_ids=(98, 99, 99, 99)) for text in TEXTS],
    "counter": [pad_text(text, index=list(range(26))) for text in TEXTS],
}
OPTIONS = {
    "packed": {"length": 40, "layout": "packed"},
    "bucketed": {"layout": "bucketed"},
    "split": {"length": 9, "overlong": "split"},
    "skip": {"length": 20, "overlong": "skip"},
}
LOADERS = {
    f"{data_name} {options_name}": make_text_factory(source=examples, shuffle=True, **options)
    for data_name, examples in DATASETS.items()
    for options_name, options in OPTIONS.items()
}

if __name__ == "__main__":
    lines = [
        json.dumps({"loader": name, **list(generate_samples(make_loader))[1]})
        for name, make_loader in LOADERS.items()
        if len(make_loader())
    ]
    print("[\n" + ",\n".join(lines) + "\n]")
