"""The rating stack on ml-latest-small, with every fifth row held out.

python -m benchmarks.ratings
"""

import numpy as np

from benchmarks import data
from benchmarks.timing import time_call
from nightrec.deployments.terminal import print_table
from nightrec.recmodels import Compute, RatingStack


def main():
    rows = data.load_movielens().select("userId", "movieId", "rating")
    is_test = np.arange(rows.height) % 5 == 4
    users, items, ratings = rows.filter(is_test)
    seconds, model = time_call(lambda: RatingStack(compute=Compute(2)).fit(*rows.filter(~is_test)))
    predictions = {"stack": model.predict(users, items), **model.predict_bases(users, items)}
    print_table(
        {"Model": name, "RMSE": np.sqrt(np.mean((predicted - ratings.to_numpy()) ** 2))}
        for name, predicted in predictions.items()
    )
    print(f"Fitted in {seconds:.1f} s")


if __name__ == "__main__":
    main()
