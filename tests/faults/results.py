"""Results are appended to a file as they come, so that parts can be run apart, and run again."""

import json


def append(path, part, name, result):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(json.dumps({"part": part, "name": name, "result": result}) + "\n")


def latest(path, part):
    """By name, the last result of each test of one part."""
    lines = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {line["name"]: line["result"] for line in lines if line["part"] == part}
