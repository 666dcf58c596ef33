"""For `polygraphy run --compare-func-script`. Add `:fp16` or `:int8` to its path for those.

Where the command names a model, boxforge's plugin gives the comparison that model's rules.
"""

from boxforge.polygraphy import for_script

compare_outputs = for_script()
fp32 = for_script(precision="fp32")
fp16 = for_script(precision="fp16")
int8 = for_script(precision="int8")
