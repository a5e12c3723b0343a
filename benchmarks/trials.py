"""Trains other people's models on torch.nn and on fastrnn, and compares losses and time.

pip install asteroid "darts[torch]" sb3-contrib pytorch-forecasting neural-amp-modeler pytorch-nlp
python -m benchmarks.trials [NAME ...]
"""

import sys
import time
from contextlib import nullcontext

import numpy as np
import torch

import fastrnn
from fastrnn.ops import log


def asteroid_dprnn(prepare):
    """Speech separation: many short bidirectional LSTMs, in a hand-written loop."""
    from asteroid.models import DPRNNTasNet

    model = DPRNNTasNet(n_src=2, n_repeats=2)
    prepare(model)
    sources = torch.randn(2, 2, 16000)
    return steps_of(model, lambda: (model(sources.sum(1)) - sources).square().mean(), 4)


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


def steps_of(model, loss_of, count):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def train():
        for _ in range(count):
            optimizer.zero_grad()
            loss = loss_of()
            loss.backward()
            optimizer.step()
            yield loss.item()

    return lambda: list(train())


def deepar(_):
    """Probabilistic forecasting, on a subclass of nn.LSTM that packs its input."""
    import pandas as pd
    from pytorch_forecasting import DeepAR, TimeSeriesDataSet

    frame = pd.DataFrame({"time": np.tile(np.arange(300), 4), "id": np.arange(1200) // 300})
    frame["value"] = np.sin(frame.time / 6 + frame.id)
    lengths = {"min_encoder_length": 48, "max_encoder_length": 96, "max_prediction_length": 24}
    data = TimeSeriesDataSet(
        frame, "time", "value", ["id"], time_varying_unknown_reals=["value"], **lengths
    )
    model = DeepAR.from_dataset(data, hidden_size=64, rnn_layers=2)
    x, y = next(iter(data.to_dataloader(batch_size=64)))
    return steps_of(model, lambda: model.loss(model(x).prediction, y), 10)


def neural_amp_modeler(_):
    """A guitar amplifier's sound, sample by sample, on a subclass of nn.LSTM."""
    from nam.models.recurrent import LSTM

    model, sound = LSTM(hidden_size=18, num_layers=3), torch.randn(16, 4096)
    return steps_of(model, lambda: (model(sound) - sound.tanh()).square().mean(), 4)


def weight_drop(_):
    """pytorch-nlp's subclass of nn.GRU, which draws a mask over its weights for each call."""
    from torchnlp.nn import WeightDropGRU

    model, x = WeightDropGRU(128, 256, weight_dropout=0.3), torch.randn(70, 20, 128)
    return steps_of(model, lambda: model(x)[0].square().mean(), 10)


CONVERTED = asteroid_dprnn, darts_gru, recurrent_ppo
ENABLED = deepar, neural_amp_modeler, weight_drop  # subclasses, which convert leaves alone


def main(*names):
    for trial in (t for t in CONVERTED + ENABLED if t.__name__ in names or not names):
        losses, seconds = {}, {"stock": [], "fastrnn": []}
        for name, prepare in [("stock", lambda model: model), ("fastrnn", fastrnn.convert)] * 3:
            torch.manual_seed(0)
            train = trial(prepare)
            enabled = name == "fastrnn" and trial in ENABLED
            with fastrnn.enable() if enabled else nullcontext(), log.record() as choices:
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
    main(*sys.argv[1:])
