"""Snake in a PyTorch module: a small network learns a periodic function, alpha included."""

import torch

import tilewise as tw


@tw.kernel
def snake(x: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    return x + tw.sin(alpha * x) ** 2 / alpha


class Snake(torch.nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.ones(channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # One fused pass here, and one more for both gradients.
        return snake(x, self.alpha)


def main() -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 32), Snake(32), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    x = torch.linspace(-4, 4, 256)[:, None]
    for step in range(301):
        loss = torch.nn.functional.mse_loss(model(x), torch.sin(3 * x))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
