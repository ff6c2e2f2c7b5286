"""The CUDA release that added each function of NVIDIA's driver API, for releases after 11.0.

scripts/driver_functions.py writes this file from the toolkit's cudaTypedefs.h.
"""

from __future__ import annotations

_FUNCTIONS = {
    (11, 1): """
        cuArrayGetSparseProperties cuDeviceGetTexture1DLinearMaxWidth cuEventRecordWithFlags
        cuGraphAddEventRecordNode cuGraphAddEventWaitNode cuGraphEventRecordNodeGetEvent
        cuGraphEventRecordNodeSetEvent cuGraphEventWaitNodeGetEvent cuGraphEventWaitNodeSetEvent
        cuGraphExecChildGraphNodeSetParams cuGraphExecEventRecordNodeSetEvent
        cuGraphExecEventWaitNodeSetEvent cuGraphUpload cuMemMapArrayAsync
        cuMipmappedArrayGetSparseProperties
    """,
    (11, 2): """
        cuArrayGetPlane cuDeviceGetDefaultMemPool cuDeviceGetMemPool cuDeviceSetMemPool
        cuGraphAddExternalSemaphoresSignalNode cuGraphAddExternalSemaphoresWaitNode
        cuGraphExecExternalSemaphoresSignalNodeSetParams
        cuGraphExecExternalSemaphoresWaitNodeSetParams cuGraphExternalSemaphoresSignalNodeGetParams
        cuGraphExternalSemaphoresSignalNodeSetParams cuGraphExternalSemaphoresWaitNodeGetParams
        cuGraphExternalSemaphoresWaitNodeSetParams cuMemAllocAsync cuMemAllocFromPoolAsync
        cuMemFreeAsync cuMemPoolCreate cuMemPoolDestroy cuMemPoolExportPointer
        cuMemPoolExportToShareableHandle cuMemPoolGetAccess cuMemPoolGetAttribute
        cuMemPoolImportFromShareableHandle cuMemPoolImportPointer cuMemPoolSetAccess
        cuMemPoolSetAttribute cuMemPoolTrimTo
    """,
    (11, 3): """
        cuFlushGPUDirectRDMAWrites cuGetProcAddress cuGraphDebugDotPrint cuGraphReleaseUserObject
        cuGraphRetainUserObject cuStreamGetCaptureInfo_v2 cuStreamUpdateCaptureDependencies
        cuUserObjectCreate cuUserObjectRelease cuUserObjectRetain
    """,
    (11, 4): """
        cuCtxCreate_v3 cuCtxGetExecAffinity cuDeviceGetExecAffinitySupport
        cuDeviceGetGraphMemAttribute cuDeviceGetUuid_v2 cuDeviceGraphMemTrim
        cuDeviceSetGraphMemAttribute cuGraphAddMemAllocNode cuGraphAddMemFreeNode
        cuGraphInstantiateWithFlags cuGraphMemAllocNodeGetParams cuGraphMemFreeNodeGetParams
    """,
    (11, 6): """
        cuArrayGetMemoryRequirements cuGraphNodeGetEnabled cuGraphNodeSetEnabled
        cuMipmappedArrayGetMemoryRequirements
    """,
    (11, 7): """
        cuGraphAddBatchMemOpNode cuGraphBatchMemOpNodeGetParams cuGraphBatchMemOpNodeSetParams
        cuGraphExecBatchMemOpNodeSetParams cuMemGetHandleForAddressRange cuModuleGetLoadingMode
        cuStreamBatchMemOp_v2 cuStreamWaitValue32_v2 cuStreamWaitValue64_v2 cuStreamWriteValue32_v2
        cuStreamWriteValue64_v2
    """,
    (11, 8): """
        cuLaunchKernelEx cuOccupancyMaxActiveClusters cuOccupancyMaxPotentialClusterSize
    """,
    (12, 0): """
        cuCtxGetId cuGetProcAddress_v2 cuGraphAddKernelNode_v2 cuGraphExecGetFlags
        cuGraphExecKernelNodeSetParams_v2 cuGraphExecUpdate_v2 cuGraphInstantiateWithParams
        cuGraphKernelNodeGetParams_v2 cuGraphKernelNodeSetParams_v2 cuKernelGetAttribute
        cuKernelGetFunction cuKernelSetAttribute cuKernelSetCacheConfig cuLibraryGetGlobal
        cuLibraryGetKernel cuLibraryGetManaged cuLibraryGetModule cuLibraryGetUnifiedFunction
        cuLibraryLoadData cuLibraryLoadFromFile cuLibraryUnload cuStreamGetId
        cuTensorMapEncodeIm2col cuTensorMapEncodeTiled cuTensorMapReplaceAddress
    """,
    (12, 1): """
        cuCoredumpGetAttribute cuCoredumpGetAttributeGlobal cuCoredumpSetAttribute
        cuCoredumpSetAttributeGlobal cuCtxSetFlags cuMulticastAddDevice cuMulticastBindAddr
        cuMulticastBindMem cuMulticastCreate cuMulticastGetGranularity cuMulticastUnbind
    """,
    (12, 2): """
        cuGraphAddNode cuGraphExecNodeSetParams cuGraphNodeSetParams cuMemAdvise_v2
        cuMemPrefetchAsync_v2
    """,
    (12, 3): """
        cuFuncGetName cuGraphAddDependencies_v2 cuGraphAddNode_v2 cuGraphConditionalHandleCreate
        cuGraphGetEdges_v2 cuGraphNodeGetDependencies_v2 cuGraphNodeGetDependentNodes_v2
        cuGraphRemoveDependencies_v2 cuKernelGetName cuStreamBeginCaptureToGraph
        cuStreamGetCaptureInfo_v3 cuStreamUpdateCaptureDependencies_v2
    """,
    (12, 4): """
        cuCtxFromGreenCtx cuCtxGetDevResource cuDevResourceGenerateDesc cuDevSmResourceSplitByCount
        cuDeviceGetDevResource cuDeviceRegisterAsyncNotification cuDeviceUnregisterAsyncNotification
        cuFuncGetParamInfo cuFuncIsLoaded cuFuncLoad cuGreenCtxCreate cuGreenCtxDestroy
        cuGreenCtxGetDevResource cuGreenCtxRecordEvent cuGreenCtxWaitEvent cuKernelGetParamInfo
        cuLibraryEnumerateKernels cuLibraryGetKernelCount cuModuleEnumerateFunctions
        cuModuleGetFunctionCount cuStreamGetGreenCtx
    """,
    (12, 5): """
        cuCtxCreate_v4 cuCtxRecordEvent cuCtxWaitEvent cuGreenCtxStreamCreate cuKernelGetLibrary
        cuStreamGetCtx_v2
    """,
    (12, 6): """
        cuMemBatchDecompressAsync
    """,
    (12, 8): """
        cuCheckpointProcessCheckpoint cuCheckpointProcessGetRestoreThreadId
        cuCheckpointProcessGetState cuCheckpointProcessLock cuCheckpointProcessRestore
        cuCheckpointProcessUnlock cuEventElapsedTime_v2 cuMemcpy3DBatchAsync cuMemcpyBatchAsync
        cuStreamGetDevice cuTensorMapEncodeIm2colWide
    """,
    (12, 9): """
        cuGreenCtxGetId cuLogsCurrent cuLogsDumpToFile cuLogsDumpToMemory cuLogsRegisterCallback
        cuLogsUnregisterCallback
    """,
    (13, 0): """
        cuCtxGetDevice_v2 cuCtxSynchronize_v2 cuDeviceGetHostAtomicCapabilities
        cuDeviceGetP2PAtomicCapabilities cuMemDiscardAndPrefetchBatchAsync cuMemDiscardBatchAsync
        cuMemGetDefaultMemPool cuMemGetMemPool cuMemPrefetchBatchAsync cuMemSetMemPool
        cuMemcpy3DBatchAsync_v2 cuMemcpyBatchAsync_v2
    """,
    (13, 1): """
        cuDevSmResourceSplit cuGraphExecGetId cuGraphGetId cuGraphNodeGetContainingGraph
        cuGraphNodeGetLocalId cuGraphNodeGetToolsId cuLaunchHostFunc_v2 cuMulticastBindAddr_v2
        cuMulticastBindMem_v2 cuStreamBeginCaptureToCig cuStreamEndCaptureToCig
        cuStreamGetDevResource
    """,
    (13, 2): """
        cuCoredumpDeregisterCompleteCallback cuCoredumpDeregisterStartCallback
        cuCoredumpRegisterCompleteCallback cuCoredumpRegisterStartCallback cuFuncGetParamCount
        cuGraphNodeGetParams cuKernelGetParamCount cuMemcpy3DWithAttributesAsync
        cuMemcpyWithAttributesAsync
    """,
    (13, 3): """
        cuLogicalEndpointAddDevice cuLogicalEndpointBindAddr cuLogicalEndpointBindMem
        cuLogicalEndpointCreate cuLogicalEndpointDestroy cuLogicalEndpointExport
        cuLogicalEndpointGetLimits cuLogicalEndpointIdRelease cuLogicalEndpointIdReserve
        cuLogicalEndpointImport cuLogicalEndpointQuery cuLogicalEndpointUnbind
        cuStreamBeginRecaptureToGraph
    """,
    (13, 4): """
        cuCheckpointOperationComplete cuDeviceGetCliqueCount cuDeviceGetCliqueInfo
        cuDeviceGetFabricClusterUuid cuGraphAddNode_v3 cuGraphNodeSetParams_v2 cuMemGetLocationInfo
    """,
    (13, 5): """
        cuFabricCpyBatchAsync cuTensorMapSetAllocationClass
    """,
}
RELEASE_BY_FUNCTION = {
    name: release for release, names in _FUNCTIONS.items() for name in names.split()
}
