"""Maps the import names to their folders. The rest of the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["ccl", "ccl.*"]) + find_packages("kernels") + find_packages("tune"),
    package_dir={"ccl": "ccl", "ccl_kernels": "kernels/ccl_kernels", "ccl_tune": "tune/ccl_tune"},
    package_data={
        "ccl": ["py.typed", "recipes/*.yaml", "recipes/*/*.yaml", "report/*.html"],
        "ccl_kernels": ["py.typed"],
        "ccl_tune": ["py.typed"],
    },
)
