"""Moved to boxforge.doctor.machine."""

# ruff: noqa: F401
from boxforge.doctor.machine import (
    Cache,
    Component,
    Device,
    Driver,
    EngineChoice,
    Jetson,
    Machine,
    numbers,
)

Part, Plan = Component, EngineChoice
