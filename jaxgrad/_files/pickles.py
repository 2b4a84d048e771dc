"""Opens pickles of models, such as `torch.save(to_torch(...))`, whose classes have since moved.

A pickle names each class by its module. So each former module has a placeholder, which imports
nothing until a pickle asks it for a class.
"""

import pkgutil
import sys
import types

_MOVED = {
    "_gradients.examples": {"GradNorms": "_gradients.norms:GradNorms"},
    "_losses.quantiles": {"Quantiles": "_losses.kinds:Quantiles"},
    "_models.graph": {"Graph": "_aten.model:Graph"},
    "_models.program": {
        "Definition": "_aten.ir:Definition",
        "Input": "_aten.ir:GraphInput",
        "Node": "_aten.ir:OpNode",
        "Program": "_aten.ir:Subgraph",
        "Ref": "_aten.ir:Ref",
        "Tensor": "_aten.ir:Tensor",
    },
    "_models.scaling": {"Standardized": "_scaling.model:Standardized"},
    "_models.scaling_plan": {
        "Input": "_scaling.plan:InputScaling",
        "Plan": "_scaling.plan:ScalingPlan",
    },
    "_models.window_units": {"WindowUnits": "_scaling.plan:WindowUnits"},
    "_torch.scaling": {"Standardized": "_scaling.in_torch:StandardizedModule"},
}


class _FormerModule(types.ModuleType):
    def __getattr__(self, name: str) -> type:
        classes = _MOVED[self.__name__.removeprefix("jaxgrad.")]
        if name not in classes:
            raise AttributeError(name)
        return pkgutil.resolve_name(f"jaxgrad.{classes[name]}")


sys.modules.update({f"jaxgrad.{name}": _FormerModule(f"jaxgrad.{name}") for name in _MOVED})
