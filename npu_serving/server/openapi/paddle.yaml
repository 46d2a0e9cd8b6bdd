tag: {name: Paddle Serving, description: "GeneralModelService, and an encrypted model's key."}
errors: Error

paths:
  /GeneralModelService/inference:
    post: &inference
      operationId: paddleInference
      summary: Run a model
      description: Among several models, the tensors' names choose.
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: "#/components/schemas/PaddleRequest"}}
          application/proto: {}
      responses:
        "200":
          description: The fetches, in the form that the request came in.
          content:
            application/json: {schema: {$ref: "#/components/schemas/PaddleReply"}}
            application/proto: {}
      refusals: [400, 401, 404, 413, 500, 501, 503, 504]
  /GeneralModelService/debug:
    post: {<<: *inference, operationId: paddleDebug, summary: The same as inference}
  /baidu.paddle_serving.predictor.general_model.GeneralModelService/inference:
    post: {<<: *inference, operationId: paddleInferenceByFullName}
  /baidu.paddle_serving.predictor.general_model.GeneralModelService/debug:
    post: {<<: *inference, operationId: paddleDebugByFullName, summary: The same as inference}
  /v2/models/{model}/GeneralModelService/inference:
    parameters: [{$ref: "#/components/parameters/model"}]
    post:
      <<: *inference
      operationId: paddleInferenceByModel
      summary: Run the model that the path names
      description: On a server of a repository, a pipeline or a language model.
  /:
    post:
      operationId: exchangeKey
      summary: Send an encrypted model's key, and learn the port
      description: >-
        Only under `--use_encryption_model`. The first key changes the server; later ones are
        compared with it. The reply waits until the model has loaded.
      security: [{adminToken: []}, {apiKey: []}, {}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [key]
              properties: {key: &base64 {type: string, contentEncoding: base64}}
      responses:
        "200":
          description: The port to call.
          content:
            application/json:
              schema:
                type: object
                required: [endpoint_list]
                properties: {endpoint_list: &integers {$ref: "#/components/schemas/Integers"}}
        "405": {description: The server has no such model.}
      refusals: [400, 401, 403, 413, 500]

schemas:
  PaddleRequest:
    type: object
    required: [tensor]
    examples:
      - tensor: [{alias_name: x, elem_type: 1, shape: [1, 4], float_data: [1, 2, 3, 4]}]
    properties:
      tensor: &tensors {type: array, items: {$ref: "#/components/schemas/PaddleTensor"}}
      fetch_var_names: {$ref: "#/components/schemas/Texts", description: With none all are given.}
      profile_server: {type: boolean}
      log_id: {type: [integer, string], minimum: 0, pattern: "^[0-9]{0,20}$"}
  PaddleReply:
    type: object
    required: [outputs, profile_time]
    properties:
      outputs:
        type: array
        items: {type: object, required: [tensor], properties: {tensor: *tensors, engine_name: {type: string}}}
      profile_time: {<<: *integers, description: Pairs of microseconds since 1970. The last is the whole call.}
      log_id: {$ref: "#/components/schemas/Count"}
  PaddleTensor:
    description: >-
      It is found by `name`, then by `alias_name`, and with neither by its position. Its values are
      in one field, flat. As in protobuf's JSON, a number may be written as a string, such as "NaN".
    type: object
    properties:
      name: {type: string}
      alias_name: {type: string}
      elem_type:
        description: >-
          0 int64, 1 float32, 2 int32, 3 float64, 4 int16, 5 float16, 7 uint8, 8 int8, 9 bool,
          10 complex64, 11 complex128, 20 string.
        type: integer
      shape: *integers
      lod: {<<: *integers, description: A sequence's offsets. They rise from 0 to the number of rows.}
      int64_data: &whole {type: array, items: {type: [integer, string]}}
      int_data: *whole
      uint32_data: *whole
      float_data: &real {type: array, items: {type: [number, string]}}
      float64_data: *real
      complex64_data: *real
      complex128_data: *real
      bool_data: {type: array, items: {type: boolean}}
      data: {$ref: "#/components/schemas/Texts"}
      tensor_content: {<<: *base64, description: "Little-endian bytes, for float16, uint8 and int8."}
