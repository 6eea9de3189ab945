"""The libraries' functions that fused steps and readers stand in for. A test traces the real calls against these."""

import sys
from typing import Any

import torch
from PIL import Image, JpegImagePlugin

from loaderpool._compat import Originals, is_defined_as, resolve
from loaderpool.torch import _private

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_F1, _PIL, _TENSOR = f"{_V1}.functional", f"{_V1}._functional_pil", f"{_V1}._functional_tensor"
_F2 = f"{_V2}.functional"
_GET_KERNEL, _IS_PURE = f"_get_kernel={_F2}._utils:_get_kernel", f"is_pure_tensor={_F2}._utils:is_pure_tensor"

IMAGE_METHODS = frozenset({"convert", "copy", "crop", "getbands", "paste", "resize", "tobytes", "transpose"})

COMMON = Originals.listed({
    "PIL.Image": "Image new frombytes frombuffer fromarray _getdecoder _getencoder _decompression_bomb_check",
    "PIL.Image:Image": f"{' '.join(IMAGE_METHODS)} __init__ __array_interface__ load frombytes _new _crop",
    "PIL.ImageOps": "expand _border _color _new_with_fill Image=PIL.Image",
    "torch": "rand randint empty tensor exp log from_numpy as_tensor",
    "torch:Tensor": "uniform_ item permute contiguous view to div div_ mul_ sub sub_ clone",
    _PIL: "crop hflip vflip pad resize get_dimensions get_image_size get_image_num_channels _parse_fill "
    "Image=PIL.Image ImageOps=PIL.ImageOps",
    _F1: f"to_tensor pil_to_tensor _compute_resized_output_size F_pil={_PIL} F_t={_TENSOR}",
})  # fmt: skip

V1 = Originals.listed({
    f"{_V1}.transforms": f"F={_F1} torch=torch",
    _F1: "center_crop crop hflip vflip pad resize resized_crop normalize convert_image_dtype get_dimensions "
    "get_image_size",
    _TENSOR: "normalize convert_image_dtype _max_value",
})  # fmt: skip

_ADJUSTING = "adjust_brightness adjust_contrast adjust_saturation"
COLOUR = Originals.listed({
    "PIL.Image": "blend",
    "PIL.Image:Image": "histogram",
    "PIL.ImageEnhance": "Brightness Color Contrast Image=PIL.Image ImageStat=PIL.ImageStat",
    **{f"PIL.ImageEnhance:{name}": "__init__ enhance" for name in ("Brightness", "Color", "Contrast")},
    "PIL.ImageStat": "Stat",
    "PIL.ImageStat:Stat": "__init__",
    "torch": "randperm",
    _PIL: f"{_ADJUSTING} ImageEnhance=PIL.ImageEnhance",
    _F1: _ADJUSTING,
})  # fmt: skip

PRESETS = Originals.listed({f"{_V1}._presets": f"F={_F1} torch=torch"})
TIMM = Originals.listed({"timm.data.transforms": f"F={_F1} random=random"})

_GEOMETRY = ("center_crop", "crop", "horizontal_flip", "vertical_flip", "pad", "resize", "resized_crop")
_V2_FUNCTIONS = Originals.listed({
    _F2: " ".join(f"{name}={_F2}._geometry:{name}" for name in _GEOMETRY)
    + f" normalize={_F2}._misc:normalize to_dtype={_F2}._misc:to_dtype to_image={_F2}._type_conversion:to_image"
    + f" pil_to_tensor={_F1}:pil_to_tensor",
    f"{_F2}._geometry": "_resize_image_pil _resized_crop_image_pil _check_interpolation _compute_resized_output_size "
    "_center_crop_compute_crop_anchor _center_crop_compute_padding _center_crop_parse_output_size "
    f"__compute_resized_output_size={_F1}:_compute_resized_output_size _get_size_image_pil={_F2}._meta:"
    f"_get_size_image_pil _crop_image_pil={_PIL}:crop _pad_image_pil={_PIL}:pad _FP={_PIL}",
    f"{_F2}._meta": f"{_GET_KERNEL} _FP={_PIL}",
    f"{_F2}._type_conversion": f"pil_to_tensor={_F1}:pil_to_tensor",
    f"{_V2}._transform": f"{_GET_KERNEL} {_IS_PURE} check_type={_V2}._utils:check_type has_any={_V2}._utils:has_any "
    f"tree_flatten={_private.PYTREE}:tree_flatten tree_unflatten={_private.PYTREE}:tree_unflatten",
    f"{_V2}._utils": f"get_size={_F2}._meta:get_size check_type {_IS_PURE}",
    f"{_V2}._geometry": f"F={_F2} query_size={_V2}._utils:query_size _get_fill={_V2}._utils:_get_fill",
    f"{_V2}._misc": f"F={_F2} {_IS_PURE} has_any={_V2}._utils:has_any",
    f"{_F2}._misc": f"_max_value={_TENSOR}:_max_value",
    f"{_V2}._type_conversion": f"F={_F2}",
    f"{_V2}._deprecated": f"_F={_F1}",
})  # fmt: skip

# What v2 registers for each function: for a PIL image, and for a tensor.
_PIL_KERNELS = {
    "center_crop": (f"{_F2}._geometry", "_center_crop_image_pil"),
    "crop": (_PIL, "crop"),
    "get_size": (f"{_F2}._meta", "_get_size_image_pil"),
    "horizontal_flip": (f"{_F2}._geometry", "_horizontal_flip_image_pil"),
    "pad": (_PIL, "pad"),
    "resize": (f"{_F2}._geometry", "__resize_image_pil_dispatch"),
    "resized_crop": (f"{_F2}._geometry", "_resized_crop_image_pil_dispatch"),
    "vertical_flip": (f"{_F2}._geometry", "_vertical_flip_image_pil"),
}
_TENSOR_KERNELS = {"normalize": (f"{_F2}._misc", "normalize_image"), "to_dtype": (f"{_F2}._misc", "to_dtype_image")}

_GEOMETRY_ON_TENSORS = Originals.listed({
    f"{_F2}._geometry": " ".join(f"{name}_image" for name in _GEOMETRY)
    + " _pad_with_scalar_fill _parse_pad_padding _do_native_uint8_resize_on_cpu"
    + " interpolate=torch.nn.functional:interpolate torch_pad=torch.nn.functional:pad",
    "torch:Tensor": "__getitem__ flip reshape",
})  # fmt: skip
_GEOMETRY_KERNELS = {name: (f"{_F2}._geometry", f"{name}_image") for name in _GEOMETRY}

JPEG = Originals.listed({
    "PIL.Image": "open",
    "PIL._imaging": "jpeg_decoder",
    "PIL.ImageFile:ImageFile": "__init__",
    "PIL.JpegImagePlugin": "JpegImageFile jpeg_factory",
    "PIL.JpegImagePlugin:JpegImageFile": "__init__ _open convert load load_prepare load_read load_end",
})  # fmt: skip

FOLDER = Originals.listed({"torchvision.datasets.folder": "default_loader pil_loader open Image=PIL.Image"})
CIFAR = Originals.listed({"torchvision.datasets.cifar": "Image=PIL.Image"})
MNIST = Originals.listed({
    "torchvision.datasets.mnist": "Image=PIL.Image _Image_fromarray=torchvision.utils:_Image_fromarray",
    "torchvision.utils": "Image=PIL.Image",
    "torch:Tensor": "__getitem__ numpy",
})  # fmt: skip


def jpeg_is_intact() -> bool:
    is_registered = Image.OPEN.get("JPEG", (None,))[0] is JpegImagePlugin.jpeg_factory
    return is_registered and "jpeg" not in Image.DECODERS and JPEG.are_intact()


class _V2Originals:
    """Its functions, and the kernels that are registered for them."""

    def __init__(self, functions: Originals, for_images: dict[str, Any], for_tensors: dict[str, Any]) -> None:
        self._functions, self._for_images, self._for_tensors = functions, for_images, for_tensors
        self._latest: tuple[list[Any], list[Any], bool] | None = None  # the functions, their kernels and the verdict

    def are_intact(self) -> bool:
        if not self._functions.are_intact():
            return False
        registry = getattr(sys.modules.get(f"{_F2}._utils"), "_KERNEL_REGISTRY", {})
        if (latest := self._latest) is None or list(map(registry.get, latest[0])) != latest[1]:
            names = [*self._for_images, *self._for_tensors]
            functions = [resolve(f"{_V2}._utils:{name}" if name == "get_size" else f"{_F2}:{name}") for name in names]
            kernels = [dict(registry.get(function, {})) for function in functions]
            latest = self._latest = functions, kernels, all(map(self._are_own_kernels, names, kernels))
        return latest[2]

    def _are_own_kernels(self, name: str, kernels: dict[type, Any]) -> bool:
        if name in self._for_images:
            kinds = [kind for kind in kernels if issubclass(kind, Image.Image)]
            return kinds == [Image.Image] and is_defined_as(kernels[Image.Image], *self._for_images[name])
        plain, wrapper = kernels.get(torch.Tensor), kernels.get(resolve("torchvision.tv_tensors:Image"))
        is_wrapper = getattr(wrapper, "__wrapped__", None) is plain
        is_wrapper &= getattr(wrapper, "__globals__", None) is vars(sys.modules[f"{_F2}._utils"])
        return is_defined_as(plain, *self._for_tensors[name]) and (is_wrapper or wrapper is plain)


V2 = _V2Originals(_V2_FUNCTIONS, _PIL_KERNELS, _TENSOR_KERNELS)
V2_ON_TENSORS = _V2Originals(
    _GEOMETRY_ON_TENSORS, {}, {**_GEOMETRY_KERNELS, "get_size": (f"{_F2}._meta", "get_size_image")}
)
V2_COLOUR = _V2Originals(
    Originals.listed({
        _F2: " ".join(f"{name}={_F2}._color:{name}" for name in _ADJUSTING.split()),
        f"{_F2}._color": f"_FP={_PIL}",
        f"{_V2}._color": f"F={_F2}",
    }),
    {name: (_PIL, name) for name in _ADJUSTING.split()}
    | {"adjust_brightness": (f"{_F2}._color", "_adjust_brightness_image_pil")},
    {},
)  # fmt: skip
