// The driver's calls for CUDA graphs. A node can only depend on earlier ones, so they run in the order of adding.
#include <list>
#include <memory>
#include <unordered_map>

#include "driver/driver.h"

using namespace sim;

struct CUgraphNode_st {
  Work work;
  std::shared_ptr<CUgraph_st> child;
  bool is_root = false;
};

struct CUgraph_st {
  std::list<CUgraphNode_st> nodes;
};

// An instance of a graph has its own copy of each node's work, with the child graphs' nodes in their places.
struct CUgraphExec_st {
  struct Span {
    size_t begin;
    size_t end;
  };

  std::vector<Work> work;
  std::unordered_map<CUgraphNode, Span> spans;

  void append(CUgraph graph) {
    for (CUgraphNode_st& node : graph->nodes) {
      size_t begin = work.size();
      if (node.child) append(node.child.get());
      if (node.work.run) work.push_back(node.work);
      spans[&node] = {begin, work.size()};
    }
  }
};

namespace {

CUresult add_node(CUgraphNode* node, CUgraph graph, size_t dependencies, CUgraphNode_st contents) {
  contents.is_root = dependencies == 0;
  *node = &graph->nodes.emplace_back(std::move(contents));
  return CUDA_SUCCESS;
}

CUresult update_node(CUgraphExec instance, CUgraphNode node, std::vector<Work> work) {
  if (!instance->spans.contains(node)) fail("a node is updated that is not in the graph");
  auto [begin, end] = instance->spans.at(node);
  if (work.size() != end - begin) fail("an update changes the number of a child graph's nodes");
  std::ranges::move(work, instance->work.begin() + begin);
  count("graph_updates");
  return CUDA_SUCCESS;
}

Work work_of(const CUDA_MEMCPY3D& copy) {
  bool is_on_device = copy.srcMemoryType == CU_MEMORYTYPE_DEVICE && copy.dstMemoryType == CU_MEMORYTYPE_DEVICE;
  if (!is_on_device || copy.Height != 1 || copy.Depth != 1)
    fail("only a plain copy on a device is simulated in a graph");
  return copy_work(copy.dstDevice + copy.dstXInBytes, copy.srcDevice + copy.srcXInBytes, copy.WidthInBytes);
}

Work work_of(const CUDA_MEMSET_NODE_PARAMS& fill) {
  if (fill.height != 1) fail("only a fill of one row is simulated in a graph");
  return fill_work(fill.dst, fill.value, fill.elementSize, fill.width);
}

CUresult list_nodes(CUgraph graph, CUgraphNode* nodes, size_t* count, bool only_roots) {
  size_t found = 0;
  for (CUgraphNode_st& node : graph->nodes) {
    if (only_roots && !node.is_root) continue;
    if (nodes && found == *count) break;
    if (nodes) nodes[found] = &node;
    ++found;
  }
  *count = found;
  return CUDA_SUCCESS;
}

}  // namespace

void sim::add_captured_work(CUgraph graph, Work work) {
  graph->nodes.push_back({.work = std::move(work), .is_root = graph->nodes.empty()});
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  *graph = new CUgraph_st;
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return list_nodes(graph, nodes, count, false);
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return list_nodes(graph, nodes, count, true);
}

CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) {
  *type = node->child ? CU_GRAPH_NODE_TYPE_GRAPH : node->work.type;
  return CUDA_SUCCESS;
}

CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t dependencies) {
  return add_node(node, graph, dependencies, {});
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t dependencies,
                              const CUDA_KERNEL_NODE_PARAMS* launch) {
  return add_node(node, graph, dependencies, {.work = kernel_work(*launch)});
}

CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t dependencies,
                              const CUDA_MEMCPY3D* copy, CUcontext) {
  return add_node(node, graph, dependencies, {.work = work_of(*copy)});
}

CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t dependencies,
                              const CUDA_MEMSET_NODE_PARAMS* fill, CUcontext) {
  return add_node(node, graph, dependencies, {.work = work_of(*fill)});
}

CUresult cuGraphAddChildGraphNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t dependencies,
                                  CUgraph child) {
  return add_node(node, graph, dependencies, {.child = std::make_shared<CUgraph_st>(*child)});
}

CUresult cuGraphAddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, const CUgraphEdgeData*,
                        size_t dependencies, CUgraphNodeParams* parameters) {
  if (parameters->type == CU_GRAPH_NODE_TYPE_KERNEL) {
    const auto* launch = reinterpret_cast<CUDA_KERNEL_NODE_PARAMS*>(&parameters->kernel);
    return cuGraphAddKernelNode(node, graph, nullptr, dependencies, launch);
  }
  if (parameters->type != CU_GRAPH_NODE_TYPE_GRAPH) {
    fail("the type " + std::to_string(parameters->type) + " of a graph's node is not known");
  }
  if (parameters->graph.ownership == CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE) {
    return add_node(node, graph, dependencies, {.child = std::shared_ptr<CUgraph_st>(parameters->graph.graph)});
  }
  return cuGraphAddChildGraphNode(node, graph, nullptr, dependencies, parameters->graph.graph);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long) {
  *instance = new CUgraphExec_st;
  (*instance)->append(graph);
  count("graph_instantiations");
  return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  delete instance;
  return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  count("graph_launches");
  for (const Work& work : instance->work) submit(stream, work);
  return CUDA_SUCCESS;
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec instance, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* launch) {
  return update_node(instance, node, {kernel_work(*launch)});
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec instance, CUgraphNode node, const CUDA_MEMCPY3D* copy, CUcontext) {
  return update_node(instance, node, {work_of(*copy)});
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec instance, CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS* fill,
                                        CUcontext) {
  return update_node(instance, node, {work_of(*fill)});
}

CUresult cuGraphExecChildGraphNodeSetParams(CUgraphExec instance, CUgraphNode node, CUgraph child) {
  CUgraphExec_st replacement;
  replacement.append(child);
  return update_node(instance, node, std::move(replacement.work));
}

// No node that allocates memory is simulated, so graphs hold none.
CUresult cuDeviceGetGraphMemAttribute(CUdevice, CUgraphMem_attribute, void* bytes) {
  *static_cast<u64*>(bytes) = 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGraphMemTrim(CUdevice) { return CUDA_SUCCESS; }
