"""ResNet-18 (He et al. 2016), as a stem, eight blocks and a head."""

from torch import Tensor, nn

CLASSES = 10


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.residual = nn.Sequential(
            _normed(inputs, outputs, 3, stride), nn.ReLU(inplace=True), _normed(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _normed(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x).add_(self.shortcut(x)).relu_()


def resnet18() -> nn.Sequential:
    model = nn.Sequential(
        nn.Sequential(_normed(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1))
    )
    for width in (64, 128, 256, 512):
        model.extend([_Block(max(64, width // 2), width), _Block(width, width)])
    return model.append(
        nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES))
    )


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))
