"""Forecast traffic speeds for the next three steps from the last twelve, with TemporalChebConv.

The series is split by time into 70% for training, 10% for choosing the epoch and 20% for testing,
and is scaled by the training part alone. With --learn-adjacency, one more network learns its
adjacency matrix too, starting from the road graph.
"""

import copy
import sys

import common
import data
import torch
import torch.nn.functional as F
from torch import nn

import gcn_ext

PAST, AHEAD, WIDTH = 12, 3, 16


class Forecaster(nn.Module):
    """Graph, time, graph, then a correction to the last value. With K = 1 it sees no neighbour."""

    def __init__(self, framework, terms):
        super().__init__()
        layer, self.framework = framework.ours.TemporalChebConv, framework
        self.first, self.second = (
            layer(1, WIDTH, terms, bias=True),
            layer(WIDTH, WIDTH, terms, bias=True),
        )
        self.in_time = nn.Conv1d(WIDTH, WIDTH, 3)
        self.head = nn.Linear(WIDTH * (PAST - 2), AHEAD)

    def forward(self, past, graph):
        h = self.framework.call(self.first, past.unsqueeze(2), *graph)
        h = self.in_time(h.flatten(0, 1)).relu().unflatten(0, past.shape[:2])
        h = self.framework.call(self.second, h, *graph)
        return past[..., -1:] + self.head(h.flatten(2))


def windows(series):
    """The past and the future of each moment, as (moments, sensors, steps)."""
    return series.unfold(0, PAST + AHEAD, 1).split([PAST, AHEAD], -1)


def fit(framework, graph, terms, train, val, epochs, adjacency=None):
    """The network of the best epoch. `adjacency` is the parameter that `graph` follows, if any."""
    torch.manual_seed(0)
    model = Forecaster(framework, terms).to(framework.device)
    model.register_parameter("adjacency", adjacency)
    optimiser, least, best = torch.optim.Adam(model.parameters(), 3e-3), torch.inf, None
    name = f"K={terms}" + ("" if adjacency is None else ", learned graph")
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(len(train[0])).split(32):
            optimiser.zero_grad()
            F.mse_loss(model(train[0][batch], graph), train[1][batch]).backward()
            optimiser.step()
            if adjacency is not None:
                # Degrees must not be negative. A ReLU would stop the zeros from ever growing.
                adjacency.detach().clamp_(min=0)
        with torch.no_grad():
            loss = F.mse_loss(model(val[0], graph), val[1]).item()
        if best is None or loss < least:
            least, best = loss, copy.deepcopy(model.state_dict())
        print(f"{name}, epoch {epoch}/{epochs}: validation loss {loss:.4f}", file=sys.stderr)
    model.load_state_dict(best)
    return model.requires_grad_(False)


def plot(actual, forecasts, sensor, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(actual[:, sensor, -1], color="black", label="measured", linewidth=1)
    axes.plot(
        forecasts[:, sensor, -1],
        color="tab:red",
        label=f"forecast {AHEAD} steps before",
        linewidth=1,
    )
    axes.set(title=f"Sensor {sensor}", xlabel="step of the test period", ylabel="speed")
    axes.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--epochs", type=common.positive, default=20)
    parser.add_argument(
        "--learn-adjacency", action="store_true", help="also report a learned graph's forecast"
    )
    parser.add_argument(
        "--plot", metavar="FILE", default="forecast.png", help="default: %(default)s"
    )
    args = parser.parse_args()

    framework = common.Framework(args.framework, args.device)
    speeds, adjacency, source = data.traffic()
    print(f"Forecasting {source}: {speeds.size(1)} sensors, {len(speeds)} steps")
    dst, src = adjacency.nonzero().T
    graph = (
        framework.graph(torch.stack([src, dst]), len(adjacency)),
        adjacency[dst, src].to(args.device),
    )
    parts = speeds.to(args.device).tensor_split([len(speeds) * 7 // 10, len(speeds) * 8 // 10])
    mean, spread = parts[0].mean(), parts[0].std()
    train, val, test = (windows((part - mean) / spread) for part in parts)

    def forecast_with(graph, terms, adjacency=None):
        return fit(framework, graph, terms, train, val, args.epochs, adjacency)(test[0], graph)

    forecasts = {"with the graph": forecast_with(graph, 3)}
    if args.learn_adjacency:
        learned = nn.Parameter(adjacency.to(args.device, copy=True))
        forecasts["learned graph"] = forecast_with([gcn_ext.Graph.from_matrix(learned)], 3, learned)
        grown = learned.cpu()[adjacency == 0].count_nonzero()
        print(f"The learned graph grew {grown} edges beside the {len(src)} that it started with")
    forecasts["without the graph"] = forecast_with(graph, 1)
    forecasts["last value"] = test[0][..., -1:].expand_as(test[1])
    print(f"\n{'':<20}{'MAE':>8}{'RMSE':>8}")
    for name, forecast in forecasts.items():
        error = (forecast - test[1]) * spread
        print(f"{name:<20}{error.abs().mean():>8.3f}{error.square().mean().sqrt():>8.3f}")
    actual, forecast = ((t * spread + mean).cpu() for t in (test[1], forecasts["with the graph"]))
    plot(actual, forecast, int(parts[0].std(0).argmax()), args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
