// The other half of src/backend/webgpu/browser.c. Its numbers stand for devices and their objects.

const ARGUMENT_BYTES = 128;
const ARGUMENT_STRIDE = 256; // the alignment that every adapter allows
const ARGUMENTS_A_BUFFER = 256;
const RANGE_BYTES = 24; // of a gpu_range: a buffer, an offset and a size, 8 bytes apart
const READ_BYTES = 32; // of a gpu_read: a range, and then a target
const SCOPES = ["validation", "internal", "out-of-memory"];
const FEATURES = ["shader-f16", "subgroups"];
const LIMITS = ["maxBufferSize", "maxStorageBufferBindingSize", "maxComputeWorkgroupStorageSize"];

class Driver {
  /** Whatever C holds by number. 0 is NULL. */
  objects = [null];
  /** The first failure's message, and whether it was for lack of memory. */
  failure = "";
  lacksMemory = false;
  device = null;
  #arguments = { buffer: null, count: ARGUMENTS_A_BUFFER };
  #encoder = null;
  #pass = null;
  #staging = null;

  /** Leaves `device` null if there is no adapter. */
  async open(baseline) {
    const ask = () => navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
    const adapter = (await ask()) ?? (await ask()); // a Chromium that has just started may refuse once
    if (!adapter) return;
    this.info = adapter.info ?? {};
    this.software = this.info.isFallbackAdapter || adapter.isFallbackAdapter || this.info.architecture === "swiftshader";
    const requiredFeatures = FEATURES.filter((name) => adapter.features.has(name));
    const requiredLimits = Object.fromEntries(LIMITS.map((name) => [name, adapter.limits[name]]));
    this.device = await adapter.requestDevice(baseline ? {} : { requiredFeatures, requiredLimits });
    this.device.lost.then(({ message }) => this.fail(new Error(`the device was lost: ${message}`)));
    for (const scope of SCOPES) this.device.pushErrorScope(scope);
  }

  fail(error) {
    if (!error || this.failure) return;
    this.failure = error.message || String(error);
    this.lacksMemory = error instanceof RangeError || error.constructor.name === "GPUOutOfMemoryError";
  }

  #keep(object) {
    return this.objects.push(object) - 1;
  }

  buffer(size) {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    return this.#keep(this.device.createBuffer({ size, usage }));
  }

  write(buffer, offset, bytes) {
    this.device.queue.writeBuffer(this.objects[buffer], offset, bytes);
  }

  /** Its source is checked now, but compiled at its first launch, which many sizes of step never have. */
  kernel(label, code, bindingCount, writes) {
    const { device } = this;
    const storage = Array.from({ length: bindingCount }, (_, i) => ((writes >> i) & 1 ? "storage" : "read-only-storage"));
    const entry = (type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } });
    const bindings = device.createBindGroupLayout({ entries: ["uniform", ...storage].map(entry) });
    const layout = device.createPipelineLayout({ bindGroupLayouts: [bindings] });
    const compute = { module: device.createShaderModule({ label, code }), entryPoint: "main" };
    const compile = () => device.createComputePipeline({ label, layout, compute });
    return this.#keep({ bindings, bindingCount, compile, pipeline: null });
  }

  #placeArguments(bytes) {
    if (this.#arguments.count === ARGUMENTS_A_BUFFER) {
      const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.COPY_DST;
      this.#arguments = { buffer: this.device.createBuffer({ size: ARGUMENTS_A_BUFFER * ARGUMENT_STRIDE, usage }), count: 0 };
    }
    const place = { buffer: this.#arguments.buffer, offset: this.#arguments.count++ * ARGUMENT_STRIDE, size: bytes.length };
    this.device.queue.writeBuffer(place.buffer, place.offset, bytes);
    return place;
  }

  call(kernel, argumentBytes, rangeAt) {
    const { bindings, bindingCount } = this.objects[kernel];
    const resources = [this.#placeArguments(argumentBytes), ...Array.from({ length: bindingCount }, (_, i) => rangeAt(i))];
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    return this.#keep({ kernel: this.objects[kernel], group: this.device.createBindGroup({ layout: bindings, entries }) });
  }

  launch(call, x, y, z) {
    this.#encoder ??= this.device.createCommandEncoder();
    this.#pass ??= this.#encoder.beginComputePass();
    const { kernel, group } = this.objects[call];
    this.#pass.setPipeline((kernel.pipeline ??= kernel.compile()));
    this.#pass.setBindGroup(0, group);
    this.#pass.dispatchWorkgroups(x, y, z);
  }

  /** Returns how many bytes it has sent to the staging buffer. */
  #submit(reads) {
    const encoder = this.#encoder ?? this.device.createCommandEncoder();
    this.#pass?.end();
    this.#encoder = this.#pass = null;
    const total = reads.reduce((sum, { size }) => sum + size, 0);
    if (total > (this.#staging?.size ?? 0)) {
      this.#staging?.destroy();
      this.#staging = this.device.createBuffer({ size: total, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    }
    let at = 0;
    for (const { buffer, offset, size } of reads) {
      if (size) encoder.copyBufferToBuffer(buffer, offset, this.#staging, at, size);
      at += size;
    }
    this.device.queue.submit([encoder.finish()]);
    return total;
  }

  /** Lack of memory is looked for first, as it makes what follows invalid too. */
  async finish(reads, memory) {
    const { device } = this;
    const total = this.#submit(reads);
    const errors = SCOPES.map(() => device.popErrorScope());
    const work = total ? this.#staging.mapAsync(GPUMapMode.READ, 0, total) : device.queue.onSubmittedWorkDone();
    for (const { value, reason } of await Promise.allSettled([...errors, work])) this.fail(value ?? reason);
    for (const scope of SCOPES) device.pushErrorScope(scope);
    if (this.failure || !total) return;
    const mapped = this.#staging.getMappedRange(0, total);
    let at = 0;
    for (const { size, target } of reads) {
      memory.bytes(target, size).set(new Uint8Array(mapped, at, size));
      at += size;
    }
    this.#staging.unmap();
  }
}

/** `awaitNext` is given whatever the module's next wait is for. That never rejects. */
export function gpuImports(memory, memoryBytes, awaitNext) {
  const drivers = [null];
  const long = (address) => memory.word(address) + 2 ** 32 * memory.word(address + 4);
  const rangeAt = (driver, address) => ({
    buffer: driver.objects[memory.word(address)],
    offset: long(address + 8),
    size: long(address + 16),
  });

  const calls = {
    buffer: (driver, bytes) => driver.buffer(bytes),
    write: (driver, buffer, offset, data, size) => driver.write(buffer, offset, memory.bytes(data, size >>> 0)),
    kernel: (driver, name, source, ...rest) => driver.kernel(memory.text(name), memory.text(source), ...rest),
    call: (driver, kernel, data, ranges) =>
      driver.call(kernel, memory.bytes(data, ARGUMENT_BYTES), (i) => rangeAt(driver, ranges + i * RANGE_BYTES)),
    launch: (driver, ...values) => driver.launch(...values),
    submit(driver, address, count) {
      const readAt = (at) => ({ ...rangeAt(driver, at), target: memory.word(at + RANGE_BYTES) });
      const reads = Array.from({ length: count }, (_, i) => readAt(address + i * READ_BYTES));
      awaitNext(driver.finish(reads, memory).catch((error) => driver.fail(error)));
    },
    describe({ device, info, software }, name, nameSize, words) {
      if (!device) return false;
      const { limits, features } = device;
      memory.setText(name, nameSize, info.description || [info.vendor, info.architecture].join(" ").trim() || "a GPU");
      const facts = [
        memoryBytes,
        Math.min(limits.maxBufferSize, limits.maxStorageBufferBindingSize),
        limits.maxComputeWorkgroupStorageSize,
        features.has("subgroups") ? (info.subgroupMinSize ?? 4) : 0,
        features.has("shader-f16"),
        Boolean(software),
      ];
      facts.forEach((fact, i) => memory.setInteger(words + 8 * i, Number(fact)));
      return true;
    },
  };

  /** A driver's first exception is kept, and ends its work. */
  const guarded = (work) => (number, ...values) => {
    const driver = drivers[number];
    try {
      return driver.failure ? 0 : work(driver, ...values);
    } catch (error) {
      driver.fail(error);
      return 0;
    }
  };

  return {
    ...Object.fromEntries(Object.entries(calls).map(([name, work]) => [name, guarded(work)])),
    open(baseline) {
      const driver = new Driver();
      awaitNext(driver.open(baseline).catch((error) => driver.fail(error)));
      return drivers.push(driver) - 1;
    },
    failure(number, message, size) {
      const { failure, lacksMemory } = drivers[number];
      if (failure) memory.setText(message, size, failure);
      return failure ? 1 + lacksMemory : 0;
    },
    close(number) {
      drivers[number].device?.destroy();
      drivers[number] = null;
    },
  };
}
