import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        layers = []
        for width in (inputs, outputs):
            layers += [
                nn.Conv2d(width, outputs, 3, padding=1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(inplace=True),
            ]
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList([Block(3, 8), Block(8, 16)])
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.decoder = Block(16, 4)
        self.head = nn.Conv2d(4, 1, 1)

    def forward(self, x):
        skip = self.encoder[0](x)
        deep = self.encoder[1](nn.functional.max_pool2d(skip, 2))
        return self.head(self.decoder(torch.cat([skip, self.up(deep)], 1)))
