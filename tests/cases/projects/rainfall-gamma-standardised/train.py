import torch
import yaml
from data import station_records
from likelihoods import LIKELIHOODS
from torch import nn
from torch.utils.data import DataLoader, Subset


def main():
    with open("config.yaml") as file:
        config = yaml.safe_load(file)
    torch.manual_seed(0)
    records = station_records(config["data"]["days"], config["data"]["scaling"])
    split = len(records) * 4 // 5
    loader = DataLoader(Subset(records, range(split)), config["train"]["batch_size"], shuffle=True)
    criterion = LIKELIHOODS[config["model"]["likelihood"]]
    model = nn.Sequential(nn.Linear(5, 24), nn.ReLU(), nn.Linear(24, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=config["train"]["lr"])
    step = 0
    for epoch in range(config["train"]["epochs"]):
        for weather, rain in loader:
            loss = criterion(model(weather), rain)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"step {step} loss {loss.item():.4f}")
            step += 1
        with torch.no_grad():
            weather, rain = records[split:]
            outputs = model(weather)
            print(
                f"epoch {epoch} validation {criterion(outputs, rain).item():.4f} wet share {outputs[:, 0].sigmoid().mean():.2f}"  # noqa: E501
            )


if __name__ == "__main__":
    main()
