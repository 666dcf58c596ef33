"""Builds the best TensorRT engine that this machine can."""

from boxforge.artifact.manifest import Engine
from boxforge.engine.build import build_engine, engine_runner
from boxforge.engine.plan import EnginePlan, plan_engine

__all__ = ["Engine", "EnginePlan", "build_engine", "engine_runner", "plan_engine"]
