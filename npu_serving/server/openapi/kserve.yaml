tag: {name: KServe, description: "KServe v2 with Triton's extensions: inference and metadata."}
errors: Error

paths:
  /v2:
    get:
      operationId: serverMetadata
      summary: The server's name, version and extensions
      responses:
        "200":
          description: Its metadata.
          content: {application/json: {schema: {$ref: "#/components/schemas/ServerMetadata"}}}
      refusals: [401]
  /v2/models/{model}:
    parameters: &model [{$ref: "#/components/parameters/model"}]
    get:
      operationId: modelMetadata
      summary: A model's versions and tensors
      responses:
        "200":
          description: Its metadata.
          content: {application/json: {schema: {$ref: "#/components/schemas/ModelMetadata"}}}
      refusals: &lookup [400, 401, 404, 500, 503, 504]
  /v2/models/{model}/config:
    parameters: *model
    get:
      operationId: modelConfig
      summary: A model's config, with what the server filled in
      responses:
        "200":
          description: Its config.
          content: {application/json: {schema: {$ref: "#/components/schemas/ModelConfig"}}}
      refusals: *lookup
  /v2/models/{model}/ready:
    parameters: *model
    get:
      operationId: modelReady
      summary: Whether a model can take requests
      responses:
        "200":
          description: It can.
          content: &ready {application/json: {schema: {$ref: "#/components/schemas/ModelReady"}}}
        "400": {description: "It cannot, or there is no such model.", content: *ready}
      refusals: [401]
  /v2/models/{model}/stats:
    parameters: *model
    get:
      operationId: modelStatistics
      summary: A model's counts and times
      responses: &statistics
        "200":
          description: An entry for each version.
          content: {application/json: {schema: {$ref: "#/components/schemas/Statistics"}}}
      refusals: [400, 401, 404, 503]
  /v2/models/stats:
    get:
      operationId: allStatistics
      summary: Every model's counts and times
      responses: *statistics
      refusals: [401]
  /v2/models/{model}/infer:
    parameters: *model
    post:
      operationId: infer
      summary: Run a model
      parameters:
        - name: Inference-Header-Content-Length
          in: header
          description: The length of the JSON that binary tensors follow. 0 is one raw tensor.
          schema: &count {$ref: "#/components/schemas/Count"}
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: "#/components/schemas/InferRequest"}}
          application/octet-stream: {}
      responses:
        "200":
          description: The outputs. Those asked for as binary follow the JSON.
          headers: {Inference-Header-Content-Length: {schema: *count}}
          content:
            application/json: {schema: {$ref: "#/components/schemas/InferReply"}}
            application/octet-stream: {}
      refusals: &running [400, 401, 404, 413, 500, 501, 503, 504]
  /v2/models/{model}/generate:
    parameters: *model
    post:
      operationId: generate
      summary: Run a model on one row, with flat JSON
      requestBody: &flat
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/GenerateRequest"}}}
      responses:
        "200":
          description: The outputs.
          content: {application/json: {schema: {$ref: "#/components/schemas/GenerateReply"}}}
      refusals: *running
  /v2/models/{model}/generate_stream:
    parameters: *model
    post:
      operationId: generateStream
      summary: The same, with an event for each reply
      requestBody: *flat
      responses:
        "200":
          description: Each event's data is a GenerateReply, or an Error.
          content: {text/event-stream: {}}
      refusals: *running

schemas:
  ServerMetadata:
    type: object
    required: [name, version, extensions]
    properties:
      name: &text {type: string}
      version: *text
      extensions: &texts {$ref: "#/components/schemas/Texts"}
  Datatype:
    enum: [BOOL, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FP16, BF16, FP32, FP64, BYTES]
  ModelMetadata:
    type: object
    required: [name, versions, platform, inputs, outputs]
    properties:
      name: *text
      versions: *texts
      platform: *text
      inputs: &described
        type: array
        items:
          type: object
          required: [name, datatype, shape]
          properties:
            name: *text
            datatype: &datatype {$ref: "#/components/schemas/Datatype"}
            shape: {$ref: "#/components/schemas/Integers", description: An open axis is -1.}
      outputs: *described
  ModelConfig:
    description: The fields of config.pbtxt under their own names, of which these are the first.
    type: object
    required: [name, max_batch_size, input, output]
    additionalProperties: true
    properties:
      name: *text
      platform: *text
      backend: *text
      max_batch_size: *count
      input: &configured
        type: array
        items:
          type: object
          additionalProperties: true
          properties: {name: *text, data_type: *text, dims: {$ref: "#/components/schemas/Integers"}}
      output: *configured
  ModelReady:
    type: object
    required: [name, ready]
    properties: {name: *text, ready: &switch {type: boolean}}
  Duration:
    type: object
    required: [count, ns]
    properties: {count: *count, ns: *count}
  Statistics:
    type: object
    required: [model_stats]
    properties:
      model_stats:
        type: array
        items:
          type: object
          required: [name, version, inference_count, execution_count]
          properties:
            name: *text
            version: *text
            last_inference: {<<: *count, description: Milliseconds since 1970.}
            inference_count: {<<: *count, description: Rows.}
            execution_count: {<<: *count, description: Batches.}
            inference_stats:
              type: object
              additionalProperties: &duration {$ref: "#/components/schemas/Duration"}
            batch_stats:
              type: array
              items: {type: object, properties: {batch_size: *count}, additionalProperties: *duration}

  InferRequest:
    type: object
    required: [inputs]
    examples: [{inputs: [{name: x, datatype: FP32, shape: [1, 4], data: [1, 2, 3, 4]}]}]
    properties:
      id: {type: string, description: The reply repeats it.}
      inputs: &tensors {type: array, items: {$ref: "#/components/schemas/KServeTensor"}}
      outputs:
        description: With none, all are given.
        type: array
        items:
          type: object
          required: [name]
          properties:
            name: *text
            parameters:
              type: object
              properties:
                binary_data: *switch
                classification: {<<: *count, description: "So many of its highest values, each as value:index[:label]."}
                <<: &shared
                  shared_memory_region: *text
                  shared_memory_offset: *count
                  shared_memory_byte_size: *count
      parameters: {$ref: "#/components/schemas/InferParameters"}
  InferParameters:
    type: object
    additionalProperties: {type: [boolean, number, string], description: For the model to read.}
    properties:
      sequence_id: {type: [integer, string]}
      sequence_start: *switch
      sequence_end: *switch
      priority: *count
      timeout: {<<: *count, description: Microseconds that it may wait in the queue.}
      binary_data_output: *switch
  KServeTensor:
    description: Its values are in `data`, in the bytes after the JSON, or in shared memory.
    type: object
    required: [name, datatype, shape]
    properties:
      name: *text
      datatype: *datatype
      shape: {type: array, maxItems: 16, items: *count}
      data:
        description: Flat or nested. Beyond strict JSON, it may hold a bare NaN or Infinity.
        type: array
        items: {type: [number, boolean, string, array]}
      parameters: {type: object, properties: {binary_data_size: *count, <<: *shared}}
  InferReply:
    type: object
    required: [model_name, model_version, outputs]
    properties:
      id: *text
      model_name: *text
      model_version: *text
      parameters: {type: object}
      outputs: *tensors
  GenerateRequest:
    description: A key for each input. Any other key is a parameter.
    type: object
    examples: [{text_input: Once upon a time, parameters: {max_tokens: 20}}]
    additionalProperties: true
    properties: {id: *text, parameters: {type: object}}
  GenerateReply:
    description: It also has a key for each output.
    type: object
    required: [model_name, model_version]
    additionalProperties: true
    properties: {id: *text, model_name: *text, model_version: *text}
