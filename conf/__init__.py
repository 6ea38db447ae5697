"""Hydra's configuration groups. It is a package so that Hydra finds it in a wheel."""
