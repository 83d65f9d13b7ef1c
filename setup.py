"""Installs the top-level folders under the one name `vlatrace_jax`."""

import setuptools

_MAPPED = ("models", "envs", "experiments")

_packages = ["vlatrace_jax"]
for _name in setuptools.find_packages("vlatrace_jax"):
  # The symlinks in vlatrace_jax/ serve a checkout; they may not survive a copy.
  if _name.split(".")[0] not in _MAPPED:
    _packages.append(f"vlatrace_jax.{_name}")
for _folder in _MAPPED:
  _packages.append(f"vlatrace_jax.{_folder}")
  _packages += [
    f"vlatrace_jax.{_folder}.{_name}"
    for _name in setuptools.find_packages(_folder)
  ]

setuptools.setup(
  packages=_packages,
  package_dir={
    "vlatrace_jax": "vlatrace_jax",
    **{f"vlatrace_jax.{folder}": folder for folder in _MAPPED},
  },
  include_package_data=False,
  package_data={
    "vlatrace_jax": ["py.typed"],
    "vlatrace_jax.interventions": ["*.csv"],
    "vlatrace_jax.experiments": ["flagfiles/*.flags"],
    "vlatrace_jax.probes": ["*.csv"],
    "vlatrace_jax.report": ["*.html", "*.css", "*.js"],
    "vlatrace_jax.models.tiny": ["data/*/*/*"],
    "vlatrace_jax.envs.libero": [
      "data/*.json",
      "data/*.csv",
      "data/starts/*/*/*.npz",
    ],
    "vlatrace_jax.experiments.selftests": ["data/*.npz"],
    "vlatrace_jax.envs.physics": ["data/*.xml"],
    "vlatrace_jax.envs.libero.original": ["requirements.txt"],
  },
)
