"""OpenVINO and ONNX Runtime as peers of the encoder, on the CPU. They need `pip install openvino nncf onnxruntime`.

Each gets the library's own network and preprocessing, and runs one stream on each core, which also decodes its images.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "CI": "true"}  # before they are imported
CALIBRATION_IMAGES = 24


def _on_each_core(make_stream, files, batch):
    """Return a function that encodes all files. `make_stream` returns a function from a batch to its features."""
    streams = [make_stream() for _ in range(torch.get_num_threads())]
    shares = [each.tolist() for each in np.array_split(range(len(files)), len(streams))]

    def work(stream, rows):
        batches = (np.stack([files[row].numpy() for row in rows[at : at + batch]]) for at in range(0, len(rows), batch))
        return np.concatenate([np.array(stream(each)) for each in batches])

    def run():
        with ThreadPoolExecutor(len(streams), initializer=torch.set_num_threads, initargs=(1,)) as pool:
            found = torch.from_numpy(np.concatenate([*pool.map(work, streams, shares)]))
        torch.set_num_threads(len(streams))
        return found

    return run


def openvino_peers(visual, files, batches):
    import nncf
    import openvino as ov

    shape = list(files[0].shape)
    model = ov.convert_model(visual, example_input=files[0][None], input=[[-1, *shape]])
    images = nncf.Dataset([files[row][None].numpy() for row in range(CALIBRATION_IMAGES)])
    advanced = nncf.AdvancedQuantizationParameters(smooth_quant_alpha=0.6, disable_bias_correction=True)
    options = {"model_type": nncf.ModelType.TRANSFORMER, "advanced_parameters": advanced}
    quantised = nncf.quantize(model.clone(), images, subset_size=CALIBRATION_IMAGES, **options)

    def stream(compiled):
        request = compiled.create_infer_request()
        return lambda x: request.infer([x], share_inputs=True)[0]

    def contender(network, batch, **settings):
        (network := network.clone()).reshape([batch, *shape])
        settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": torch.get_num_threads()}
        return _on_each_core(partial(stream, ov.compile_model(network, "CPU", settings)), files, batch)

    rest = ({}, {"INFERENCE_PRECISION_HINT": "f32"})  # the type of all that is not quantised: by default the fastest
    return {
        "OpenVINO": [partial(contender, model, batch) for batch in batches],
        "OpenVINO, int8": [partial(contender, quantised, batch, **each) for batch in batches for each in rest],
    }


def onnxruntime_peers(visual, files, batches, folder: Path):
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic

    onnxruntime.disable_telemetry_events()
    example, exported, quantised = torch.stack([files[0], files[1]]), folder / "float.onnx", folder / "int8.onnx"
    program = torch.onnx.export(visual, (example,), input_names=["x"], dynamic_shapes=[{0: "images"}], verbose=False)
    for value in (output for node in program.model.graph for output in node.outputs if not output.is_graph_output()):
        value.shape = value.type = None  # the quantiser infers them again, and trips over the exporter's
    program.save(exported)
    quantize_dynamic(exported, quantised, ["MatMul", "Gemm"], per_channel=True, weight_type=QuantType.QInt8)

    def stream():
        (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(quantised, options, providers=["CPUExecutionProvider"])
        return lambda x: session.run(None, {"x": x})[0]

    return {"ONNX Runtime, int8": [partial(_on_each_core, stream, files, batch) for batch in batches]}
