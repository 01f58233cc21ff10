// Loads this package's WebAssembly, in Node and in browsers. It needs nothing else.
//
//   import { load } from "./model.mjs";
//   const [best] = (await load()).classify({ data, width, height });

/** `source` is the name of a file beside this one, a URL, or a file's bytes. */
export async function load(source = "model.wasm") {
  const isAddress = typeof source === "string" || source instanceof URL;
  const bytes = isAddress ? await read(new URL(source, import.meta.url)) : source;
  return new Model((await WebAssembly.instantiate(bytes)).instance.exports);
}

async function read(url) {
  if (url.protocol === "file:" && globalThis.process?.versions?.node) {
    const { readFile } = await import(/* webpackIgnore: true */ /* @vite-ignore */ "node:fs/promises");
    return readFile(url);
  }
  const response = await fetch(url);
  if (!response.ok) throw new Error(`cannot fetch ${url}: ${response.status}`);
  return response.arrayBuffer();
}

const NO_MEMORY = 3;
const size = (shape) => shape.reduce((a, b) => a * b);

class Model {
  #wasm;
  #Input;

  constructor(wasm) {
    this.#wasm = wasm;
    if (!wasm.start()) this.#require(NO_MEMORY);
    /** As in manifest.json. */
    this.contract = JSON.parse(this.#text(wasm.polu_description())).contract;
    const { task, classes, dtype, output_shape } = this.contract;
    const length = { features: 0, binary: 2 }[task] ?? output_shape[0];
    this.classes = classes ?? Array.from({ length }, (_, index) => `${index}`);
    this.#Input = dtype === "uint8" ? Uint8Array : Float32Array;
  }

  /** Every class as {index, label, probability}, from the likeliest down. */
  classify(picture) {
    if (!this.classes.length) throw new Error("the network gives features, not classes: use embed");
    const output = this.embed(picture);
    const chances = this.#call(output, Float32Array, this.classes.length, this.#wasm.polu_probabilities);
    // Probabilities round to 0 and to 1, where the outputs still differ.
    const scores = this.contract.task === "binary" ? chances : output;
    return this.classes
      .map((label, index) => ({ index, label, probability: chances[index] }))
      .sort((a, b) => scores[b.index] - scores[a.index] || a.index - b.index);
  }

  /** The network's own output for a picture. */
  embed(picture) {
    return this.run(this.preprocess(picture));
  }

  /** One input, from an upright picture of any size with RGBA bytes, as `ImageData` holds them. */
  preprocess({ data, width, height }) {
    const areBytes = ArrayBuffer.isView(data) && data.BYTES_PER_ELEMENT === 1;
    const areSizes = [width, height].every((n) => Number.isInteger(n) && n > 0);
    if (!areBytes || !areSizes || data.length !== 4 * width * height) {
      throw new TypeError("a picture must be {data, width, height}, with four bytes for each pixel");
    }
    return this.#call(data, this.#Input, size(this.contract.shape), (pixels, input) => {
      this.#wasm.drop_alpha(pixels, width * height);
      return this.#wasm.polu_preprocess(pixels, width, height, 3 * width, input);
    });
  }

  /** The outputs for any number of inputs, which lie one after another. */
  run(inputs) {
    const each = size(this.contract.shape), count = inputs.length / each;
    if (inputs[Symbol.toStringTag] !== this.#Input.name || !Number.isInteger(count)) {
      throw new TypeError(`inputs must be a ${this.#Input.name} with ${each} values for each`);
    }
    const length = count * size(this.contract.output_shape);
    return this.#call(inputs, Float32Array, length, (x, y) => this.#wasm.polu_run(x, y, count, 1));
  }

  /** Copies `given` in, has `compute` write a result from it, and copies that out. */
  #call(given, Result, length, compute) {
    const wasm = this.#wasm, mark = wasm.take_memory(0);
    const take = (bytes) => (bytes < 2 ** 31 && wasm.take_memory(bytes) >>> 0) || this.#require(NO_MEMORY);
    try {
      const from = take(given.byteLength), to = take(length * Result.BYTES_PER_ELEMENT);
      new Uint8Array(wasm.memory.buffer).set(new Uint8Array(given.buffer, given.byteOffset, given.byteLength), from);
      this.#require(compute(from, to));
      return new Result(wasm.memory.buffer, to, length).slice();
    } finally {
      wasm.give_back(mark);
    }
  }

  #require(code) {
    if (code) throw new Error(this.#text(this.#wasm.polu_error(code)));
  }

  #text(address) {
    const bytes = new Uint8Array(this.#wasm.memory.buffer, address >>> 0);
    return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
  }
}
