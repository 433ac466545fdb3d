// Time models on onnxruntime-web's wasm backend, taking turns. bench_wasm.py writes the job.
const fs = require("node:fs");
const ort = require("onnxruntime-web");

const ARRAYS = {
  bool: Uint8Array, float32: Float32Array, int8: Int8Array, int32: Int32Array,
  int64: BigInt64Array, uint8: Uint8Array,
};

function tensor({ dtype, shape, base64 }) {
  const bytes = Uint8Array.from(Buffer.from(base64, "base64"));
  return new ort.Tensor(dtype, new ARRAYS[dtype](bytes.buffer), shape);
}

async function main() {
  const job = JSON.parse(fs.readFileSync(0, "utf8"));
  ort.env.wasm.numThreads = 1;
  const feeds = Object.fromEntries(Object.entries(job.inputs).map(([k, v]) => [k, tensor(v)]));
  const sessions = [];
  for (const path of job.models) {
    sessions.push(await ort.InferenceSession.create(fs.readFileSync(path)));
  }
  const least = sessions.map(() => Infinity);
  for (let round = 0; round < job.rounds; round++) {
    for (const [at, session] of sessions.entries()) {
      const start = process.hrtime.bigint();
      await session.run(feeds);
      least[at] = Math.min(least[at], Number(process.hrtime.bigint() - start) / 1e6);
    }
  }
  console.log(JSON.stringify(least));
}

main();
