"""Whether two answers to a math problem are the same. Only `math_worker` imports this, since SymPy is slow to load.

`spelling` tidies the text, `structure` takes it apart into `forms` such as lists and equations, `units` and `values`
read the smallest parts, and `comparison` decides, with `algebra` for two formulas. Equal value is not enough: `work`
and `copying` say whether the answer is finished. `asked`, `choices` and `renaming` use what the question says.
"""

from grpo_plugins.rewards.equivalence.comparison import equivalent

__all__ = ["equivalent"]
