"""Build the package from the values in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {name: settings[f"{name}_requirements"].split() for name in ("cluster", "onnx", "bench")}
extras["dev"] = settings["dev_requirements"].split() + [item for extra in extras.values() for item in extra]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"],
    license="Apache-2.0",
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["physiolab*"]),
    include_package_data=True,
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={"console_scripts": ["physiolab=physiolab.cli.main:main"]},
)
