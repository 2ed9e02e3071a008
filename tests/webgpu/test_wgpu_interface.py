"""src/backend/webgpu/wgpu.h against the headers that come with the library."""

import os
import re
from pathlib import Path

from support import ROOT, attempt

OURS = ROOT / "src/backend/webgpu/wgpu.h"
VALUES = {
    "SUCCESS": "Status_Success MapAsyncStatus_Success RequestDeviceStatus_Success",
    "SPONTANEOUS": "CallbackMode_AllowSpontaneous",
    "DISCRETE": "AdapterType_DiscreteGPU",
    "INTEGRATED": "AdapterType_IntegratedGPU",
    "SOFTWARE": "AdapterType_CPU",
    "ON_VULKAN": "BackendType_Vulkan",
    "PRIMARY_BACKENDS": "InstanceBackend_Primary",
    "INSTANCE_EXTRAS": "SType_InstanceExtras",
    "SOURCE_WGSL": "SType_ShaderSourceWGSL",
    "FEATURE_F16": "FeatureName_ShaderF16",
    "FEATURE_SUBGROUP": "NativeFeature_Subgroup",
    "OUT_OF_MEMORY": "ErrorType_OutOfMemory",
    "STAGE_COMPUTE": "ShaderStage_Compute",
    "BIND_UNIFORM": "BufferBindingType_Uniform",
    "BIND_WRITTEN": "BufferBindingType_Storage",
    "BIND_READ": "BufferBindingType_ReadOnlyStorage",
    "MAP_READ": "MapMode_Read",
    "USE_MAP_READ": "BufferUsage_MapRead",
    "USE_COPY_SOURCE": "BufferUsage_CopySrc",
    "USE_COPY_TARGET": "BufferUsage_CopyDst",
    "USE_UNIFORM": "BufferUsage_Uniform",
    "USE_STORAGE": "BufferUsage_Storage",
}
# Our struct, theirs, and our field=their field.
STRUCTS = [
    "instance_extras InstanceExtras backends=backends flags=flags",
    "instance_descriptor InstanceDescriptor next=nextInChain",
    "adapter_info AdapterInfo vendor=vendor device=device description=description type=adapterType"
    " backend=backendType vendor_id=vendorID device_id=deviceID",
    "limits Limits binding_bytes=maxStorageBufferBindingSize buffer_bytes=maxBufferSize"
    " shared_bytes=maxComputeWorkgroupStorageSize",
    "callback BufferMapCallbackInfo mode=mode function=callback user=userdata1",
    "callback RequestDeviceCallbackInfo mode=mode function=callback user=userdata1",
    "device_descriptor DeviceDescriptor feature_count=requiredFeatureCount limits=requiredLimits"
    " features=requiredFeatures on_loss=deviceLostCallbackInfo"
    " on_error.function=uncapturedErrorCallbackInfo.callback",
    "buffer_descriptor BufferDescriptor usage=usage size=size",
    "head ShaderModuleDescriptor label=label",
    "source ShaderSourceWGSL chain.type=chain.sType code=code",
    "layout_entry BindGroupLayoutEntry binding=binding stages=visibility type=buffer.type",
    "list_descriptor PipelineLayoutDescriptor count=bindGroupLayoutCount items=bindGroupLayouts",
    "pipeline_descriptor ComputePipelineDescriptor layout=layout module=compute.module"
    " entry=compute.entryPoint",
    "group_entry BindGroupEntry binding=binding buffer=buffer offset=offset size=size",
    "group_descriptor BindGroupDescriptor layout=layout count=entryCount entries=entries",
]


def claims():
    for ours, theirs in VALUES.items():
        yield from (f"(long)WGPU_{ours} == (long)WGPU{name}" for name in theirs.split())
    for ours, theirs, *fields in map(str.split, STRUCTS):
        yield f"sizeof(wgpu_{ours}) == sizeof(WGPU{theirs})"
        for own, other in (field.split("=") for field in fields):
            yield f"offsetof(wgpu_{ours}, {own}) == offsetof(WGPU{theirs}, {other})"


def test_values_and_layouts(tmp_path):
    headers = Path(os.environ["INGLE_WGPU_LIBRARY"]).parent
    checks = "".join(f'if (!({claim})) puts("{claim}");\n' for claim in claims())
    source = f'#include "{OURS}"\n#include "{headers}/wgpu.h"\n#include <stdio.h>\n'
    flags = ["-I", ROOT / "src", "-I", ROOT / "include", "-o", tmp_path / "check"]
    done = attempt("cc", *flags, "-x", "c", "-", stdin=f"{source}int main(void) {{{checks}}}")
    assert done.returncode == 0, done.stderr
    assert attempt(tmp_path / "check").stdout == b""


def test_every_value_is_checked():
    assert set(re.findall(r"^    WGPU_(\w+) =", OURS.read_text(), re.MULTILINE)) == set(VALUES)
