from torch import nn


class Forecaster(nn.Module):
    """Predicts a day from the hours before it. Each window is standardised, so that one model serves all meters."""

    def __init__(self, context_hours, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(context_hours, width), nn.GELU(), nn.Linear(width, 24))

    def forward(self, past):
        level = past.mean(1, keepdim=True)
        spread = past.std(1, keepdim=True)
        scaled = (past - level) / spread
        return self.layers(scaled) * spread + level
