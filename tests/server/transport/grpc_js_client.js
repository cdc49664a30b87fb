// Calls a server with @grpc/grpc-js, and prints what came back as JSON. Arguments: the address and the protos' folder.
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [address, protos] = process.argv.slice(2);
const definition = loader.loadSync("inference.proto", { includeDirs: [protos], keepCase: true, longs: Number });
const Service = grpc.loadPackageDefinition(definition).inference.GRPCInferenceService;

const connect = (options) =>
  new Service(address, grpc.credentials.createInsecure(), { "grpc.enable_http_proxy": 0, ...options });
const request = (model_name, name, datatype, shape, raw, id) => ({
  model_name,
  id,
  inputs: [{ name, datatype, shape }],
  raw_input_contents: [raw],
});
const tiny = (number) => request("tiny", "input", "FP32", [1, 16], Buffer.alloc(64, number), String(number));
const large = request("size", "x", "UINT8", [6e6], Buffer.alloc(6e6, "abc"), "large");
const summary = (reply) => [reply.id, reply.raw_output_contents[0].toString("hex")];
const failure = (error) => [grpc.status[error.code], error.details];

const infer = (client, message) =>
  new Promise((done) => client.ModelInfer(message, (error, reply) => done(error ? failure(error) : summary(reply))));

const stream = (client, messages, options = {}) =>
  new Promise((done) => {
    const call = client.ModelStreamInfer(options);
    const replies = [];
    call.on("data", (reply) => replies.push(summary(reply.infer_response)));
    call.on("error", (error) => done(failure(error)));
    call.on("end", () => setImmediate(done, replies));
    messages.forEach((message) => call.write(message));
    if (!options.deadline) call.end();
  });

async function main() {
  const plain = connect({});
  const gzip = connect({ "grpc.default_compression_algorithm": grpc.compressionAlgorithms.gzip });
  const many = Array.from({ length: 200 }, (_, number) => tiny(number));
  const found = {
    error: await infer(plain, { model_name: "é 100%" }),
    deadline: await stream(plain, [], { deadline: Date.now() + 100 }),
    unary: await Promise.all(many.map((each) => infer(plain, each))),
    streamed: await stream(plain, many),
    large: [await infer(plain, large), await infer(gzip, large)],
    gzip: await stream(gzip, many),
  };
  console.log(JSON.stringify(found));
  plain.close();
  gzip.close();
}

main();
