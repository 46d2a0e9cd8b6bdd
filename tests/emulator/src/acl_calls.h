/* Every AscendCL call that the emulator serves. Include the types first: ours or the real ones. */
#pragma once
#pragma GCC visibility push(default)

/* process.c */
aclError aclInit(const char *config);
aclError aclFinalize(void);
aclError aclrtGetVersion(int32_t *major, int32_t *minor, int32_t *patch);
aclError aclrtGetRunMode(aclrtRunMode *mode);
const char *aclrtGetSocName(void);
aclError aclrtGetDeviceCount(uint32_t *count);
aclError aclrtGetPhyDevIdByUserDevId(int32_t id, int32_t *physical);

/* calls.c */
const char *aclGetRecentErrMsg(void);

/* contexts.c */
aclError aclrtSetDevice(int32_t id);
aclError aclrtResetDevice(int32_t id);
aclError aclrtGetDevice(int32_t *id);
aclError aclrtCreateContext(aclrtContext *handle, int32_t id);
aclError aclrtDestroyContext(aclrtContext handle);
aclError aclrtSetCurrentContext(aclrtContext handle);
aclError aclrtGetCurrentContext(aclrtContext *handle);

/* streams.c */
aclError aclrtCreateStream(aclrtStream *handle);
aclError aclrtDestroyStream(aclrtStream handle);
aclError aclrtDestroyStreamForce(aclrtStream handle);
aclError aclrtSynchronizeStream(aclrtStream handle);
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream handle, int32_t milliseconds);

/* events.c */
aclError aclrtCreateEvent(aclrtEvent *handle);
aclError aclrtDestroyEvent(aclrtEvent handle);
aclError aclrtRecordEvent(aclrtEvent handle, aclrtStream stream);
aclError aclrtSynchronizeEvent(aclrtEvent handle);
aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent handle);
aclError aclrtEventElapsedTime(float *milliseconds, aclrtEvent start, aclrtEvent end);

/* memory.c */
aclError aclrtMalloc(void **address, size_t size, aclrtMemMallocPolicy policy);
aclError aclrtFree(void *address);
aclError aclrtMallocHost(void **address, size_t size);
aclError aclrtFreeHost(void *address);
aclError aclrtGetMemInfo(aclrtMemAttr kind, size_t *available, size_t *total);

/* copies.c */
aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t size, aclrtMemcpyKind kind);
aclError aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size,
                          aclrtMemcpyKind kind, aclrtStream stream);
aclError aclrtMemset(void *address, size_t room, int32_t value, size_t size);

/* datasets.c */
aclDataBuffer *aclCreateDataBuffer(void *address, size_t size);
aclError aclUpdateDataBuffer(aclDataBuffer *buffer, void *address, size_t size);
aclError aclDestroyDataBuffer(const aclDataBuffer *buffer);
void *aclGetDataBufferAddr(const aclDataBuffer *buffer);
size_t aclGetDataBufferSizeV2(const aclDataBuffer *buffer);
aclmdlDataset *aclmdlCreateDataset(void);
aclError aclmdlDestroyDataset(const aclmdlDataset *dataset);
aclError aclmdlAddDatasetBuffer(aclmdlDataset *dataset, aclDataBuffer *buffer);
size_t aclmdlGetDatasetNumBuffers(const aclmdlDataset *dataset);
aclDataBuffer *aclmdlGetDatasetBuffer(const aclmdlDataset *dataset, size_t index);
aclError aclmdlSetDatasetTensorDesc(aclmdlDataset *dataset, aclTensorDesc *desc, size_t index);
aclTensorDesc *aclmdlGetDatasetTensorDesc(const aclmdlDataset *dataset, size_t index);

/* tensors.c */
size_t aclDataTypeSize(aclDataType type);
aclTensorDesc *aclCreateTensorDesc(aclDataType type, int rank, const int64_t *dims,
                                   aclFormat format);
void aclDestroyTensorDesc(const aclTensorDesc *desc);
size_t aclGetTensorDescNumDims(const aclTensorDesc *desc);
size_t aclGetTensorDescSize(const aclTensorDesc *desc);
aclError aclGetTensorDescDimV2(const aclTensorDesc *desc, size_t axis, int64_t *size);

/* configs.c */
aclmdlConfigHandle *aclmdlCreateConfigHandle(void);
aclError aclmdlDestroyConfigHandle(aclmdlConfigHandle *config);
aclError aclmdlSetConfigOpt(aclmdlConfigHandle *config, aclmdlConfigAttr option, const void *value,
                            size_t size);

/* models.c */
aclError aclmdlLoadWithConfig(const aclmdlConfigHandle *config, uint32_t *id);
aclError aclmdlLoadFromFile(const char *path, uint32_t *id);
aclError aclmdlLoadFromMem(const void *bytes, size_t size, uint32_t *id);
aclError aclmdlQuerySize(const char *path, size_t *work, size_t *weights);
aclError aclmdlUnload(uint32_t id);

/* descriptions.c */
aclmdlDesc *aclmdlCreateDesc(void);
aclError aclmdlDestroyDesc(aclmdlDesc *desc);
aclError aclmdlGetDesc(aclmdlDesc *desc, uint32_t id);
size_t aclmdlGetNumInputs(aclmdlDesc *desc);
size_t aclmdlGetNumOutputs(aclmdlDesc *desc);
size_t aclmdlGetInputSizeByIndex(aclmdlDesc *desc, size_t index);
size_t aclmdlGetOutputSizeByIndex(aclmdlDesc *desc, size_t index);
const char *aclmdlGetInputNameByIndex(const aclmdlDesc *desc, size_t index);
const char *aclmdlGetOutputNameByIndex(const aclmdlDesc *desc, size_t index);
aclDataType aclmdlGetInputDataType(const aclmdlDesc *desc, size_t index);
aclDataType aclmdlGetOutputDataType(const aclmdlDesc *desc, size_t index);
aclFormat aclmdlGetInputFormat(const aclmdlDesc *desc, size_t index);
aclFormat aclmdlGetOutputFormat(const aclmdlDesc *desc, size_t index);
aclError aclmdlGetInputDims(const aclmdlDesc *desc, size_t index, aclmdlIODims *dims);
aclError aclmdlGetOutputDims(const aclmdlDesc *desc, size_t index, aclmdlIODims *dims);
aclError aclmdlGetCurOutputDims(const aclmdlDesc *desc, size_t index, aclmdlIODims *dims);
aclError aclmdlGetInputIndexByName(const aclmdlDesc *desc, const char *name, size_t *index);
aclError aclmdlGetOutputIndexByName(const aclmdlDesc *desc, const char *name, size_t *index);

/* gears.c */
aclError aclmdlGetDynamicBatch(const aclmdlDesc *desc, aclmdlBatch *batches);
aclError aclmdlGetDynamicHW(const aclmdlDesc *desc, size_t index, aclmdlHW *sizes);
aclError aclmdlGetInputDynamicGearCount(const aclmdlDesc *desc, size_t index, size_t *count);
aclError aclmdlGetInputDynamicDims(const aclmdlDesc *desc, size_t index, aclmdlIODims *gears,
                                   size_t count);
aclError aclmdlSetDynamicBatchSize(uint32_t id, aclmdlDataset *inputs, size_t index, uint64_t rows);
aclError aclmdlSetDynamicHWSize(uint32_t id, aclmdlDataset *inputs, size_t index, uint64_t height,
                                uint64_t width);
aclError aclmdlSetInputDynamicDims(uint32_t id, aclmdlDataset *inputs, size_t index,
                                   const aclmdlIODims *dims);

/* execute.c */
aclError aclmdlExecute(uint32_t id, const aclmdlDataset *inputs, aclmdlDataset *outputs);
aclError aclmdlExecuteAsync(uint32_t id, const aclmdlDataset *inputs, aclmdlDataset *outputs,
                            aclrtStream stream);

#pragma GCC visibility pop
