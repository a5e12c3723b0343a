"""Forecast the next day's hourly bike demand, with a GRU and the pinball loss.

--data takes hour.csv of UCI Bike Sharing (Fanaee-T and Gama, 2013), or any table with its columns
dteday, hr, cnt, holiday, weathersit, temp, hum and windspeed. Without it, the data are simulated.
"""

import sys
import time
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Annotated

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
import typer
from pandas.tseries.api import guess_datetime_format
from torch import Tensor, nn
from typer import Option

import fastrnn
from fastrnn.errors import InputError
from fastrnn.training import read_columns

DAY, WEEK = 24, 168
WINDOW = HORIZON = DAY
# A fold learns from up to a year, of which the end steers the rate, and forecasts what follows.
HISTORY, VALIDATION, FOLD = 52 * WEEK, 2 * WEEK, 4 * WEEK
ARIMA_HISTORY = 12 * WEEK
OBSERVED = ["cnt", "weathersit", "temp", "hum", "windspeed"]  # never known ahead of time
QUANTILES = [0.1, 0.5, 0.9]


def read(path: Path) -> pd.DataFrame:
    """Return a row for every hour, with NaN in those that the file lacks."""
    table = pd.DataFrame(read_columns(path, ["dteday"], numbers=["hr", "holiday", *OBSERVED]))
    # Weeks of dates can be read in only one order of day and month.
    guesses = (guess_datetime_format(table.dteday[0], dayfirst) for dayfirst in (False, True))
    for form in filter(None, chain(guesses, ["%m/%d/%y", "%d/%m/%y", "%d.%m.%y"])):
        with suppress(ValueError):
            table.index = pd.to_datetime(table.dteday, format=form).dt.normalize()
            break
    else:
        raise InputError(f"{path}: write every dteday in one form, such as 2011-01-31")
    table.index += pd.to_timedelta(table.hr.to_numpy(), "h")
    if table.index.hasnans or table.index.has_duplicates or not table.hr.isin(range(DAY)).all():
        raise InputError(f"{path}: each row needs a dteday, and an hr from 0 to 23 of its own")
    hours = (table.index.max() - table.index.min()) / pd.Timedelta(hours=1)
    if sparse := [name for name in OBSERVED if table[name].count() < hours / 2]:
        raise InputError(f"{path}: most hours from {table.index.min()} on have no {sparse[0]}")
    return table[["holiday", *OBSERVED]].sort_index().asfreq("h")


def simulate() -> pd.DataFrame:
    rng, hours = np.random.default_rng(0), pd.date_range("2024-01-01", periods=20 * WEEK, freq="h")
    holiday = np.repeat(rng.random(len(hours) // DAY) < 0.04, DAY)
    drift = pd.DataFrame(rng.normal(size=(len(hours), 3))).ewm(span=4 * DAY).mean().to_numpy()
    temp, hum, wind = 0.5 + drift.T
    rush, stroll = (
        sum(np.exp(-(((hours.hour - peak) / width) ** 2)) for peak in peaks)
        for peaks, width in (([8, 17], 1.5), ([14], 4))
    )
    rate = (20 + 400 * np.where(holiday | (hours.day_of_week > 4), stroll, rush)) * np.exp(
        temp - hum
    )
    columns = [holiday, rng.poisson(rate), 1 + (hum > 0.6), temp, hum, wind]
    return pd.DataFrame(np.stack(columns, 1), hours, ["holiday", *OBSERVED])


def features(table: pd.DataFrame, past: slice) -> tuple[Tensor, Tensor, float, float]:
    """Return each hour's inputs and demand, scaled to the range in `past`, and that range."""
    observed = table[OBSERVED]
    low, span = observed[past].min(), (observed[past].max() - observed[past].min()).replace(0, 1)
    scaled, hours = (observed - low) / span, table.index
    holiday = table.holiday.groupby(hours.date).transform("max").fillna(0)
    free = holiday.where(hours.day_of_week < 5, 1)
    filled = scaled.ffill()
    # These are known a day ahead: earlier demand, the usual demand of such hours, and the calendar.
    earlier = [series.shift(lag) for series in (filled.cnt, free) for lag in (DAY, WEEK)]
    alike = filled.cnt.groupby([hours.hour, free])
    earlier.append(alike.transform(lambda days: days.shift().ewm(span=10).mean()))
    calendar = [holiday, free, np.eye(DAY)[hours.hour], np.eye(7)[hours.day_of_week]]
    inputs = np.nan_to_num(np.column_stack([filled, np.ones(len(table)), *earlier, *calendar]))
    return torch.tensor(inputs).float(), torch.tensor(scaled.cnt.values).float(), low.cnt, span.cnt


class Forecaster(nn.Module):
    def __init__(self, inputs: int, hidden: int, stock: bool, cho: bool) -> None:
        super().__init__()
        self.gru = (
            nn.GRU(inputs, hidden) if stock else fastrnn.GRU(inputs, hidden, reset_after=not cho)
        )
        self.output = nn.Linear(hidden, len(QUANTILES))

    def forward(self, inputs: Tensor, origins: Tensor) -> Tensor:
        """Return (HORIZON, origins, quantiles) for the hours from each origin on."""
        window = inputs[origins + torch.arange(-WINDOW, HORIZON)[:, None]]
        window[WINDOW:, :, : len(OBSERVED) + 1] = 0  # hides the future, and flags it as hidden
        return self.output(self.gru(window)[0][WINDOW:]).sort().values


def pinball(forecast: Tensor, demand: Tensor, origins: Tensor) -> Tensor:
    actual = demand[origins + torch.arange(HORIZON)[:, None]]
    error, level = (actual[..., None] - forecast)[actual.isfinite()], torch.tensor(QUANTILES)
    return torch.maximum(level * error, (level - 1) * error).mean()


def forecast_fold(
    table: pd.DataFrame, start: int, epochs: int, stock: bool, cho: bool, int8: bool = False
) -> np.ndarray:
    """Learn from the hours before `start`, and return (FOLD, quantiles), forecast day by day."""
    first, split = max(start - HISTORY, 0), start - VALIDATION
    inputs, demand, low, span = features(table, slice(first, split))
    training = torch.arange(first + WEEK + WINDOW, split - HORIZON + 1)
    validation = torch.arange(split, start - HORIZON + 1)
    model = Forecaster(inputs.shape[1], 64, stock, cho)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
    best = model
    for _ in range(epochs):
        for origins in training[torch.randperm(len(training))].split(64):
            optimizer.zero_grad()
            pinball(model(inputs, origins), demand, origins).backward()
            optimizer.step()
        with torch.no_grad():
            loss = pinball(model(inputs, validation), demand, validation).item()
        if loss < plateau.best:
            best = deepcopy(model)
        plateau.step(loss)
    if int8:
        fastrnn.freeze(best, torch.int8)
    days = best(inputs, torch.arange(start, start + FOLD, HORIZON)).detach()
    return (days.transpose(0, 1).flatten(0, 1).numpy() * span + low).clip(0)


def arima_fold(demand: pd.Series, start: int, period: int) -> np.ndarray:
    """Seasonal ARIMA(2, 0, 1)(1, 0, 1) of 24 hours, on the change since `period` hours before."""
    from statsmodels.tsa.statespace.sarimax import SARIMAX

    base = demand.ffill().shift(period).to_numpy()
    first = max(start - ARIMA_HISTORY, period)
    change = (demand.to_numpy() - base)[first : start + FOLD]
    model = SARIMAX(change[:-FOLD], order=(2, 0, 1), seasonal_order=(1, 0, 1, DAY))
    fitted, days = model.fit(disp=False, maxiter=200, cov_type="none"), []
    for day in change[-FOLD:].reshape(-1, HORIZON):
        days.append(fitted.forecast(HORIZON))
        fitted = fitted.extend(day)
    return (base[start : start + FOLD] + np.concatenate(days)).clip(0)


def main(
    data: Annotated[Path | None, Option(help="An hourly table.")] = None,
    folds: Annotated[int, Option(min=1, help="Test periods of four weeks, at the end.")] = 2,
    epochs: Annotated[int, Option(min=1)] = 15,
    arima: Annotated[bool, Option("--arima", help="Fit seasonal ARIMA too.")] = False,
    cho: Annotated[bool, Option("--cho", help="Use Cho's form of the GRU.")] = False,
    stock: Annotated[bool, Option("--stock", help="Use torch.nn.GRU.")] = False,
    int8: Annotated[bool, Option("--int8", help="Forecast with the GRU frozen to int8.")] = False,
    seed: int = 0,
    plot: Path = Path("bike-demand.png"),
) -> None:
    if cho and stock:
        raise InputError("torch.nn.GRU does not have Cho's form")
    torch.manual_seed(seed)
    table = read(data) if data else simulate()
    starts = range(len(table) - folds * FOLD, len(table), FOLD)
    if starts[0] < 6 * WEEK:
        raise InputError(f"{folds} folds need {6 + 4 * folds} weeks, not {len(table) // WEEK}")

    started = time.perf_counter()
    quantiles = np.concatenate([forecast_fold(table, s, epochs, stock, cho, int8) for s in starts])
    seconds = time.perf_counter() - started
    low, median, high = quantiles.T
    actual = table.cnt[starts[0] :]
    forecasts = {"GRU": median, "a week earlier": table.cnt.ffill().shift(WEEK)[starts[0] :]}
    for name, period in {"ARIMA, daily": DAY, "ARIMA, weekly": WEEK}.items() if arima else ():
        forecasts[name] = np.concatenate([arima_fold(table.cnt, s, period) for s in starts])
    print(f"{actual.count():,} hours, forecast up to {HORIZON} ahead")
    for name, forecast in forecasts.items():
        error = (actual - forecast).dropna()
        print(f"{name:<16} MAE {error.abs().mean():6.1f}  RMSE {(error**2).mean() ** 0.5:6.1f}")
    print(f"the 80% interval holds {actual.between(low, high).sum() / actual.count():.0%} of them")
    print(f"trained in {seconds:.1f} s on {'torch.nn' if stock else 'fastrnn'}.GRU")

    figure, axes = plt.subplots(figsize=(11, 4), layout="constrained")
    hours = actual.index[:WEEK]
    axes.plot(hours, actual[:WEEK], "k.", label="actual")
    axes.plot(hours, median[:WEEK], label="forecast")
    axes.fill_between(hours, low[:WEEK], high[:WEEK], alpha=0.3, label="80% interval")
    axes.set(ylabel="rentals per hour")
    axes.legend()
    figure.savefig(plot)
    print(f"drew {plot}")


if __name__ == "__main__":
    try:
        typer.run(main)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
