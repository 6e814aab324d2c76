import json
import random

IGNORED = -100


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def texts(count=60, seed=0):
    """Of uneven lengths, some longer than a sequence, and no two alike."""
    rng = random.Random(seed)
    return [f"{n}:" + "".join(rng.choices("abcdefgé ", k=rng.choice([1, 5, 20, 90]))) + "." for n in range(count)]


def write_texts(path, count=60, seed=0):
    return write_rows(path, [{"text": text} for text in texts(count, seed)])


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


def sequences(batch):
    """(input ids, labels) of each sequence that is not all padding."""
    return [
        (tuple(micro.input_ids[row].tolist()), tuple(micro.labels[row].tolist()))
        for micro in batch.micro_batches
        for row in range(len(micro.input_ids))
        if micro.mask is None or micro.mask[row].any()
    ]
