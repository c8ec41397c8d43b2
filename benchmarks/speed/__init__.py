"""Our speed beside that of other servers and methods. `python -m benchmarks.speed --help`.

conceptserve train senn wdbc.csv --label diagnosis --name cancer    # 30 columns
    conceptserve train protopnet flowers/ --backbone resnet18 --name float
    conceptserve export checkpoints/float-1.safetensors --name int8 --precision int8 --max-loss 2

    python -m benchmarks.speed install    # each peer, into an environment of its own
    python -m benchmarks.speed tables exported/cancer --data wdbc.csv    # or local
    python -m benchmarks.speed growth exported/cancer --data wdbc.csv --rounds 3
    python -m benchmarks.speed images exported/float exported/int8 --data flowers/test
    python -m benchmarks.speed explanation exported/float --data flowers/test    # or post-hoc, jpeg
    python -m benchmarks.speed texts exported/banking77 --data banking77/test.csv --rounds 5

The figures here and in docs/results.md are from two cores of an AMD EPYC with AVX2 and no VNNI. The
servers take turns in random order, for seven rounds of two seconds, in a network namespace that has
only loopback. libcurl sends the load, from 32 callers, or 8 for batches, with 1,024 rows on each
stream. Every reply is checked. Rates are medians, and a ratio is the median of the ratios within
each round. The machine's speed drifts by a tenth between runs, so compare only within one.

Ours runs with its defaults, log and metrics included, and sends five terms. The peers have no
validation, and a run on each core for photos, whose shorter side is 256 pixels. Triton's native
ONNX Runtime backend isn't on PyPI.

tables. A bare grpc.aio server answers 2,420 calls a second, and one whose handler does nothing
3,330. Eight of our streams answer 8,120. ONNX Runtime alone runs 455,000 rows a second on one core
and 907,000 on both. In a table the model is under half of our time, and the rest is picking,
checking and wording the terms on one interpreter.

Behind pyvoy, which runs Python inside Envoy, our service answers 5,750 single calls a second. We
don't use it: Envoy owns the process, so tokens, deadlines, upload limits, health checks and
draining would each need a second implementation. It also adds 100 MB, and one stream is faster.

images. We serve 0.94 times the best peer's rate, and 0.91 in int8. With `--max-batch 4` we serve
46.2 and 79.2 a second, or 0.99 and 0.96. A bare grpc.aio server gets 46.0 and 80.5, and ONNX
Runtime alone 49.7 from decoded pixels. A lone photo's 25 ms is 1.08 times decode plus compute.

post-hoc and jpeg, on a 2.6 GHz Xeon. Integrated gradients take 50 steps. Grad-CAM takes 1.8 times
as long as we do, which is mostly PyTorch against ONNX Runtime. We decode 12-megapixel JPEGs of 3.0
and 4.6 MB in 0.20 and 0.26 of the time of Pillow's full decode and resize.

local. `predict_batch` takes 3.3 ms for an array of 1,024 rows, which is 1.5 times ONNX Runtime
alone. Reading every label makes that 4.7 ms, and every term 19 ms. One row takes 4.4 times ONNX
Runtime's time, for about 70 small NumPy calls. `predict --out` is timed on 200,000 rows.

growth. One worker and the callers already keep most of both cores busy.

    rows a second    1 worker  2        4
    Predict          2,660     3,180    2,780
    JSON             4,990     6,360    5,190
    eight streams    7,340     8,020    7,190
    PredictTable     170,000   206,000  221,000

    rows in a PredictTable call    1,024    10,240   65,536
    time                           7.3 ms   57 ms    440 ms
    peak memory, from 120 MB       130 MB   187 MB   358 MB

int8 and fp16. The agreement is what `export` prints for default protopnet models, on the validation
and test pictures together: 225 of the flowers and 665 of the birds. A time is ONNX Runtime's CPU
time for one picture on one thread, as the median of 21 rounds in turns.

On so few examples, chance decides much of the loss. The flowers' ResNet-18 changes six labels, all
where float32's two best logits were within 0.2. With 8-bit weights instead of 7, its backbone takes
28.5 ms instead of 20.9.
"""
