tag: {name: KServe management, description: "The repository, shared memory and the log's settings."}
errors: Error

paths:
  /v2/repository/index:
    post:
      operationId: repositoryIndex
      summary: Every model, loaded or not
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties: {ready: {type: [boolean, "null"], description: Only those that are ready.}}
      responses:
        "200":
          description: A row for each version.
          content:
            application/json: {schema: {type: array, items: {$ref: "#/components/schemas/IndexRow"}}}
      refusals: [400, 401, 413]
  /v2/repository/models/{model}/load:
    parameters: [&model {$ref: "#/components/parameters/model"}]
    post: &load
      operationId: loadModel
      summary: Load or reload a model
      security: &admin [{adminToken: []}, {}]
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/LoadRequest"}}}
      responses: &done
        "200": {description: Done. The body is empty.}
      refusals: &control [400, 401, 403, 404, 413, 500, 501, 503]
  /v2/repository/models/{model}/unload:
    parameters: [*model]
    post: &unload
      operationId: unloadModel
      summary: Unload a model, once its requests are answered
      security: *admin
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/UnloadRequest"}}}
      responses: *done
      refusals: *control
  /v2/repository/{repository}/models/{model}/load:
    parameters: &in_repository
      - {name: repository, in: path, required: true, description: Ignored., schema: &name {type: string, minLength: 1}}
      - *model
    post: {<<: *load, operationId: loadModelOfRepository}
  /v2/repository/{repository}/models/{model}/unload:
    parameters: *in_repository
    post: {<<: *unload, operationId: unloadModelOfRepository}

  /v2/{memory}/status:
    parameters:
      - &memory
        name: memory
        in: path
        required: true
        description: CUDA's is always empty, and takes no region.
        schema: {enum: [systemsharedmemory, cudasharedmemory]}
    get: &regions
      operationId: listRegions
      summary: The registered regions of shared memory
      responses:
        "200":
          description: The regions.
          content:
            application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Region"}}}
      refusals: [401, 403, 404]
  /v2/{memory}/region/{region}/status:
    parameters: &region [*memory, {name: region, in: path, required: true, schema: *name}]
    get: {<<: *regions, operationId: describeRegion, summary: One region}
  /v2/{memory}/region/{region}/register:
    parameters: *region
    post: &register
      operationId: registerRegion
      summary: Register a region
      description: The server needs `--allow-client-shm`.
      security: *admin
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Region"}}}
      responses: *done
      refusals: [400, 401, 403, 404, 413, 501]
  /v2/{memory}/register:
    parameters: [*memory]
    post:
      <<: *register
      operationId: registerUnnamedRegion
      summary: Always refused, since a region needs a name
      responses: {}
  /v2/{memory}/region/{region}/unregister:
    parameters: *region
    post: &unregister
      operationId: unregisterRegion
      summary: Unregister a region
      security: *admin
      responses: *done
      refusals: [401, 403, 404]
  /v2/{memory}/unregister:
    parameters: [*memory]
    post: {<<: *unregister, operationId: unregisterRegions, summary: Unregister every region}

  /v2/logging:
    get:
      operationId: logSettings
      summary: The log's settings
      responses: &settings
        "200":
          description: The settings as they stand.
          content: &log {application/json: {schema: {$ref: "#/components/schemas/LogSettings"}}}
      refusals: [401, 403]
    post:
      operationId: changeLogSettings
      summary: Change some of them
      security: *admin
      requestBody: {content: *log}
      responses: *settings
      refusals: [400, 401, 403, 413]

  /v2/trace/setting:
    get: &read_traces
      operationId: traceSettings
      summary: Which requests are traced. It needs `--trace-config mode=opentelemetry`
      responses: &traces
        "200":
          description: The settings as they stand.
          content: &trace {application/json: {schema: {$ref: "#/components/schemas/TraceSettings"}}}
      refusals: [400, 401, 403, 501]
    post: &change_traces
      operationId: changeTraceSettings
      summary: Change the level, the rate or the count. Null takes a change back
      security: *admin
      requestBody: {content: *trace}
      responses: *traces
      refusals: [400, 401, 403, 413, 501]
  /v2/models/{model}/trace/setting:
    parameters: [*model]
    get: {<<: *read_traces, operationId: modelTraceSettings}
    post: {<<: *change_traces, operationId: changeModelTraceSettings}

schemas:
  IndexRow:
    description: A model that was never loaded has only a name.
    type: object
    required: [name]
    properties:
      name: &text {type: string}
      version: *text
      state: {enum: [READY, LOADING, UNLOADING, UNAVAILABLE]}
      reason: *text
  LoadRequest:
    type: object
    properties:
      parameters:
        type: [object, "null"]
        additionalProperties: false
        properties:
          config: {type: string, description: A config as JSON that replaces the folder's.}
        patternProperties:
          "^file:": {type: string, contentEncoding: base64, description: The file at the key's path.}
  UnloadRequest:
    type: object
    properties:
      parameters: {type: [object, "null"], properties: {unload_dependents: &switch {type: boolean}}}
  Region:
    type: object
    required: [key, byte_size]
    properties:
      name: {type: string, readOnly: true}
      key: {type: string, description: Its name for shm_open.}
      offset: &count {$ref: "#/components/schemas/Count"}
      byte_size: *count
  LogSettings:
    type: object
    additionalProperties: false
    properties:
      log_file: {type: string, readOnly: true}
      log_info: *switch
      log_warning: *switch
      log_error: *switch
      log_verbose_level: {type: integer, minimum: 0, maximum: 4294967295}
      log_format: {enum: [default, ISO8601, json]}
  TraceSettings:
    type: object
    properties:
      trace_level: {type: [array, "null"], items: {enum: ["OFF", TIMESTAMPS, TENSORS]}}
      trace_rate: {type: [string, integer, "null"], description: One request in so many is traced.}
      trace_count: {type: [string, integer, "null"], description: How many more; -1 is no limit.}
      trace_mode: {const: opentelemetry, readOnly: true}
      url: &shown {type: string, readOnly: true}
      resource: *shown
      bsp_max_queue_size: *shown
      bsp_schedule_delay: *shown
      bsp_max_export_batch_size: *shown
