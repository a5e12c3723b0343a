"""Collects each benchmark's rows, and prints them as tables of ratios at the end."""

from pathlib import Path

import pytest
import torch

from benchmarks.report import Report
from fastrnn.backends import native

REPORT = Report()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="add the slow contenders and shapes")
    parser.addoption("--table", type=Path, help="write the tables to this Markdown file")
    parser.addoption("--chart", type=Path, help="draw the layers' ratios in this image file")
    parser.addoption("--instruction-set", help="force one of those that `fastrnn info` lists")


def pytest_configure(config):
    if name := config.getoption("--instruction-set"):
        native.load("cpu").use_instruction_set(name)


def pytest_collection_modifyitems(items):
    # The BSLA step changes the process's allocator for good, so it comes last.
    items.sort(key=lambda item: item.name == "test_bsla_step")


@pytest.fixture
def full(request):
    return request.config.getoption("--full")


@pytest.fixture
def report(benchmark):
    """Returns add(table, row, result, **columns).

    The tables' contenders take turns, which pytest-benchmark cannot arrange. It times fastrnn's
    call again by itself, and keeps the medians from the turns as extra information.
    """

    def add(table, row, result, **columns):
        if table:
            REPORT.add(table, row, result, **columns)
        benchmark.group, calls = table, round(0.01 / result.seconds["fastrnn"]) or 1
        benchmark.extra_info.update(result.seconds, ratio=result.ratio)

        def call():
            result.ours()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()

        benchmark.pedantic(call, iterations=calls, rounds=3)

    return add


def pytest_terminal_summary(terminalreporter, config):
    if not (REPORT.tables or REPORT.notes):
        return
    text = REPORT.markdown()
    terminalreporter.write_sep("=", "fastrnn beside its peers")
    terminalreporter.write(text)
    if path := config.getoption("--table"):
        path.write_text(text, encoding="utf-8")
    if path := config.getoption("--chart"):
        REPORT.chart(path)
