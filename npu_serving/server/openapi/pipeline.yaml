tag: {name: Pipeline, description: "Paddle Serving's pipelines, on a server that runs one."}
errors: PipelineError

paths:
  /{service}/{method}:
    parameters:
      - name: service
        in: path
        required: true
        description: The pipeline's name. One that has none answers to any.
        schema: {type: string, minLength: 1}
      - name: method
        in: path
        required: true
        description: Any word. The older WebService, around one model, takes only `prediction`.
        schema: {type: string, minLength: 1, default: prediction}
    post:
      operationId: pipelinePrediction
      summary: Run the pipeline
      requestBody:
        content:
          application/json:
            schema:
              anyOf:
                - $ref: "#/components/schemas/PipelineRequest"
                - $ref: "#/components/schemas/WebServiceRequest"
      responses:
        "200":
          description: The reply. A pipeline tells an op's failure here too, in `err_no`.
          content:
            application/json:
              schema:
                anyOf:
                  - $ref: "#/components/schemas/PipelineReply"
                  - $ref: "#/components/schemas/WebServiceReply"
      refusals: [400, 401, 404, 413, 500, 503, 504]

schemas:
  PipelineError:
    type: object
    required: [error]
    properties:
      error: &text {type: string}
      message: {type: string, description: The same as `error`.}
      code: {type: integer, description: gRPC's status.}
      details: {type: array}
  PipelineRequest:
    type: object
    examples: [{key: [x], value: ["1, 2, 3, 4"]}]
    properties:
      key: &texts {$ref: "#/components/schemas/Texts"}
      value: *texts
      tensors: &tensors {type: array, items: {$ref: "#/components/schemas/PipelineTensor"}}
      logid: {type: [integer, string]}
      clientip: *text
  PipelineReply:
    type: object
    required: [err_no, err_msg, key, value, tensors]
    properties:
      err_no:
        description: 0 is success, 5000 a bad input and 6000 a timeout. An op may give its own.
        type: integer
      err_msg: *text
      key: *texts
      value: *texts
      tensors: *tensors
  PipelineTensor:
    type: object
    properties:
      name: *text
      elem_type:
        description: >-
          0 int64, 1 float32, 2 int32, 3 float64, 4 int16, 5 float16, 6 uint16, 7 uint8, 8 int8,
          9 bool, 12 text, 13 a .npy file.
        type: integer
      shape: &integers {$ref: "#/components/schemas/Integers"}
      lod: *integers
      int64_data: &whole {type: array, items: {type: [integer, string]}}
      int_data: *whole
      uint32_data: *whole
      float_data: &real {type: array, items: {type: [number, string]}}
      float64_data: *real
      complex64_data: *real
      complex128_data: *real
      bool_data: {type: array, items: {type: boolean}}
      str_data: *texts
      byte_data: {type: string, contentEncoding: base64}
  WebServiceRequest:
    description: For the older WebService, unless its script reads the body itself.
    type: object
    required: [feed, fetch]
    properties:
      feed: {type: array, items: {type: object}, description: For each row its inputs by name.}
      fetch: *texts
  WebServiceReply:
    type: object
    required: [result]
    properties:
      result: {description: What the script's postprocess gives.}
