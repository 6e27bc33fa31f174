import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

FEATURES = ["age", "tenure", "spend", "orders"]


def read_tables(rng, count=240):
    customers = pd.DataFrame(
        {"customer": np.arange(count), "age": rng.integers(18, 80, count), "tenure": rng.gamma(2.0, 9.0, count)}
    )
    customers["churned"] = (rng.random(count) < 1 / (1 + customers["tenure"] / 15)).astype(float)
    orders = pd.DataFrame({"customer": rng.integers(0, count, 1300), "amount": rng.gamma(2.0, 20.0, 1300)})
    return customers, orders


def build_features(customers, orders):
    totals = orders.groupby("customer")["amount"].agg(spend="sum", orders="count").reset_index()
    table = customers.merge(totals, on="customer", how="left")
    features = StandardScaler().fit_transform(table[FEATURES])
    return features.astype("float32"), table["churned"].to_numpy("float32")
