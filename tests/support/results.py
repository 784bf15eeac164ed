"""Reading what `tilewire batch` wrote."""

import json


def lines_of(path):
    lines = [*map(json.loads, path.read_bytes().splitlines())]
    by_id = {line["id"]: line for line in lines}
    assert len(by_id) == len(lines)
    return by_id
