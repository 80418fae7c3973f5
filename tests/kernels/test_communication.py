"""Which kernels are communication. The names are those in each library's source, as a trace spells them."""

import pytest

from support.traces import column, gpu, host, text_of

COMMUNICATION = [
    "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
    "ncclSymkDevKernel_AllGather_STMC(ncclSymkDevWorkArgs4K)",
    "void rcclGenericKernel<1, false>(ncclDevKernelArgsStorage<4096ul>)",
    "mscclKernel_Sum_half_Simple_false(ncclDevComm*)",
    "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*, unsigned long)",
    "void <unnamed>::multimem_all_gather_kernel<(int)16>(char *, char *)",
    "void (anonymous namespace)::one_shot_all_reduce_kernel<float, 16, 8>(float**, float*)",
    "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<c10::BFloat16, 16, 2>(c10::BFloat16**)",
    "_ZN12_GLOBAL__N_126multimem_all_reduce_kernelIN3c108BFloat16ELi16EEEvPT_mPPjmm",
    "c10d::symmetric_memory::barrier_kernel(unsigned int**, int, int, int, unsigned long)",
    "c10d::nvshmem_extension::exchangeSplitAndOffset(long*, long*, int)",
    "void c10d::nccl_extension::lsa_put_kernel<float>(void**, int)",
    "nvshmemi_proxy_rma_entrypoint(void*, void*)",
    "void barrier_on_stream_kernel_threadgroup<(threadgroup_t)1>(int, int)",
    "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(vllm::RankData*)",
    "void quickreduce::allreduce_prototype_twoshot<quickreduce::AllReduceTwoshot<__half>, __half>(__half const*)",
    "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<0, __half, 2>(int)",
    "void flashinfer::trtllm_mnnvl_allreduce::oneshotAllreduceFusionKernel<8, __nv_bfloat16, false, 0>(int)",
    "void flashinfer::mixed_comm::reducescatter_kernel<8>(int)",
    "void flashinfer::comm::pcie_ipc::ipc_rsag_push_param_kernel<__half>(int)",
    "void flashinfer::comm::ulysses::ulysses_a2a_kernel<__half>(int)",
    "flashinfer::trtllm_alltoall::moeAllToAllKernel(int)",
    "void tensorrt_llm::kernels::moe_alltoall::moeA2ADispatchKernel<8>(int)",
    "void userbuffers_fp16_sum_inplace_gpu_mc_rs<8>(int, int)",
    "void deep_ep::legacy::internode_ll::dispatch<true, 7168>(void*)",
]
COMPUTE = [
    "triton_poi_fused_add_all_reduce_4",
    "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float> >(at::native::ReduceOp<float>)",
    "void at::native::_scatter_gather_elementwise_kernel<128, 8>(int)",
    "void softmax<flash::Allreduce<4>, deep_ep::Config>(ncclDataType_t)",
    "void cutlass::device_kernel<cutlass::gemm::kernel::GemmAllReduce>(int)",
    "void flashinfer::trtllm_allreduce::reduce_fusion::rms_norm_kernel<__half>(int)",
    "flashinfer::trtllm_alltoall::computeSendRecvIndicesKernel(int)",
    "void moe::smallGatherKernel<float>(int)",
    "all_gather_matmul_kernel",
]


@pytest.mark.parametrize(("names", "kind"), [(COMMUNICATION, "communication"), (COMPUTE, "compute")])
def test_a_kernel_is_known_by_its_name(summary, names, kind):
    found = summary(text_of(*(gpu(name, 10 * n, 5) for n, name in enumerate(names))))
    assert column(found["kernels"], "kind") == dict.fromkeys(names, kind)
    assert found[f"{kind}_us"] == 5 * len(names)


@pytest.mark.parametrize("more", [[], gpu("Memcpy HtoD", 5, 1, category="gpu_memcpy")])
def test_a_trace_of_the_range_profiler_is_named_as_one(command, more):
    counters = host("cuda_profiler_range", "gemm", 2, 3, **{"dram__bytes_read.sum": 64})
    err = command(text_of(host("cuda_runtime", "cudaLaunchKernel", 0, 1), counters, more)).err
    assert "CUPTI's range profiler" in err
    assert "without profiler_metrics" in err
    assert "left out CUDA" not in err
