"""Prints the path of the script for `polygraphy run --compare-func-script`."""

from boxforge.polygraphy import COMPARE_SCRIPT

print(COMPARE_SCRIPT)
