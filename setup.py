"""CMake owns the build; see CMakeLists.txt."""

from setuptools import setup

setup(cmake_source_dir=".")
