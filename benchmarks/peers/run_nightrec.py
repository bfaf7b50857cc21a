"""nightrec at its defaults, with the log's settings from `benchmarks.logs`."""

import json
import sys
from importlib import metadata
from pathlib import Path

from benchmarks.logs import LOGS
from nightrec.recmodels import Compute


def main(directory):
    request = json.loads((directory / "request.json").read_text())
    log = LOGS[request["log"]]
    recommender = log.fit_recommender(request["as_of"], compute=Compute(threads=1, device="cpu"))
    table = recommender.recommend_many(request["users"], k=10)
    lists = dict(table.group_by("user_id").agg("item_id").rows())
    result = {"version": metadata.version("nightrec"), "lists": lists, "details": {}}
    (directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
