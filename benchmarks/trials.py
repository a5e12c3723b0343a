"""Trains other people's models before and after fastrnn.convert, and compares losses and time.

pip install asteroid "darts[torch]" sb3-contrib
python -m benchmarks.trials
"""

import time

import numpy as np
import torch

import fastrnn
from fastrnn.ops import log


def asteroid_dprnn(prepare):
    """Speech separation: many short bidirectional LSTMs, in a hand-written loop."""
    from asteroid.models import DPRNNTasNet

    model = DPRNNTasNet(n_src=2, n_repeats=2)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    prepare(model)
    sources = torch.randn(2, 2, 16000)

    def train():
        for _ in range(4):
            loss = (model(sources.sum(1)) - sources).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    return lambda: list(train())


def darts_gru(prepare):
    """Forecasting: a stacked GRU inside a Lightning module, trained by Lightning."""
    from darts import TimeSeries
    from darts.models import BlockRNNModel
    from pytorch_lightning import Callback

    losses = []

    class Watch(Callback):
        def on_train_start(self, trainer, module):
            prepare(module)

        def on_train_batch_end(self, trainer, module, outputs, *_):
            losses.append(outputs["loss"].item())

    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary"], False)
    model = BlockRNNModel(
        input_chunk_length=96,
        output_chunk_length=24,
        model="GRU",
        hidden_dim=64,
        n_rnn_layers=2,
        dropout=0.1,
        n_epochs=1,
        random_state=0,
        pl_trainer_kwargs={"callbacks": [Watch()], "accelerator": "cpu", **quiet},
    )
    series = TimeSeries.from_values(np.sin(np.arange(1400, dtype=np.float32) / 4))

    def train():
        model.fit(series)
        return losses

    return train


def recurrent_ppo(prepare):
    """Reinforcement learning: an LSTM called one step at a time, with a carried state."""
    from sb3_contrib import RecurrentPPO

    model = RecurrentPPO("MlpLstmPolicy", "CartPole-v1", n_epochs=4, seed=0, device="cpu")
    prepare(model.policy)

    def train():
        for _ in range(3):
            model.learn(128, reset_num_timesteps=False)
            yield model.logger.name_to_value["train/loss"]

    return lambda: list(train())


def main():
    for trial in (asteroid_dprnn, darts_gru, recurrent_ppo):
        losses, seconds = {}, {"stock": [], "fastrnn": []}
        for name, prepare in [("stock", lambda model: model), ("fastrnn", fastrnn.convert)] * 3:
            torch.manual_seed(0)
            train = trial(prepare)
            with log.record() as choices:
                start = time.perf_counter()
                losses[name] = np.array(train())
                seconds[name].append(time.perf_counter() - start)
            assert {choice.backend for choice in choices} == ({"cpu"} if name != "stock" else set())
        stock, ours = map(np.median, seconds.values())
        gap = np.abs(losses["fastrnn"] / losses["stock"] - 1).max()
        print(
            f"{trial.__name__}: {stock:.2f} s to {ours:.2f} s ({stock / ours:.2f}x); "
            f"{len(losses['stock'])} losses differ by {gap:.1e} of their size at most"
        )


if __name__ == "__main__":
    main()
