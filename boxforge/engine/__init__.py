"""Builds the best TensorRT engine that this machine can."""

from boxforge.engine.build import Engine, build_engine, engine_runner
from boxforge.engine.plan import ENGINE_FILES, EnginePlan, plan_engine

__all__ = ["ENGINE_FILES", "Engine", "EnginePlan", "build_engine", "engine_runner", "plan_engine"]
