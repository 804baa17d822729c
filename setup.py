"""Packaging. The top-level gin/ directory is installed as data, inside t5peek."""

from setuptools import find_namespace_packages, setup

setup(
    packages=[
        *find_namespace_packages(include=["t5peek", "t5peek.*"], exclude=["*.__pycache__"]),
        "t5peek.gin_files",
        *(f"t5peek.gin_files.{directory}" for directory in find_namespace_packages("gin")),
    ],
    package_dir={"t5peek.gin_files": "gin"},
    package_data={"": ["*.gin", "*.jinja", "*.js", "*.jsonl", "*.tsv", "*.txt", "*.pyi", "py.typed"]},
)
