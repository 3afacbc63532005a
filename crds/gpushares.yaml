# Generated from api/ by `cargo xtask crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpushares.gpushare.dev
spec:
  group: gpushare.dev
  names:
    kind: GpuShare
    plural: gpushares
    singular: gpushare
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.memory
      name: Memory
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.runningPods
      name: Running
      type: integer
    - jsonPath: .status.waitingPods
      name: Waiting
      type: integer
    - jsonPath: .status.outdatedPods
      name: Outdated
      type: integer
    - jsonPath: .status.summary
      name: Pods
      type: string
    - jsonPath: .status.roomForPods
      name: Room
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A slice of a GPU for each pod of this namespace that has the label
          gpushare.dev/share with this share's name. Pods on one GPU compute at the same time, through
          CUDA MPS.
        properties:
          spec:
            description: >-
              What each pod of the share gets. A change applies to pods created after it,
              never to running ones.
            properties:
              computeBurst:
                description: |-
                  True: the pod may use all of the GPU's streaming multiprocessors while its neighbours are idle, and keeps to its
                  compute limit while one is busy. Any limit is then safe, and is rounded down to the card's steps. A kernel whose
                  blocks wait for each other can hang, unless it is launched as cooperative. Left out: false.
                nullable: true
                type: boolean
              computeLimitPercent:
                description: |-
                  The most of the GPU's streaming multiprocessors that one process may use, from 1 to 100. It is a cap, not a
                  reservation; 100 means none. Under most caps cuBLAS gives wrong results on an H100 SXM or H200, so there it is
                  lowered to the nearest safe one; 12, 25, 50 and 100 are safe. Left out, the chart's default applies, or no cap
                  on an untested GPU of compute capability 9.0 or later. The status shows the cap in force.
                format: int32
                maximum: 100.0
                minimum: 1.0
                nullable: true
                type: integer
              computePriority:
                description: "Normal, or Low: the kernels of a Low pod yield to those of its Normal neighbours. Left out: Normal."
                enum:
                - Normal
                - Low
                - null
                nullable: true
                type: string
              containers:
                description: |-
                  The names of the containers that get the GPU. An init container uses the share of a container after it, and
                  books no more. Left out: the pod's default container, else its first.
                items:
                  maxLength: 63
                  pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                  type: string
                maxItems: 16
                type: array
              engineSizing:
                description: |-
                  Whether vLLM, SGLang, JAX, TensorFlow and CuPy get memory defaults that fit the share. Left out: true, unless
                  pythonSpawn is Never.
                nullable: true
                type: boolean
              gpuModels:
                description: |-
                  The GPU models that pods may run on, as whole words of the model's name in any letter case: H100 matches
                  "NVIDIA H100 80GB HBM3", and A10 does not match an A100. Left out: any model.
                items:
                  maxLength: 64
                  pattern: "[A-Za-z0-9]"
                  type: string
                maxItems: 16
                type: array
              isolation:
                description: |-
                  PerShare: no other share's pods run on this share's GPUs, so no one else's GPU fault reaches it. PerNamespace:
                  only pods of this namespace run on them. Left out: None.
                enum:
                - None
                - PerShare
                - PerNamespace
                - null
                nullable: true
                type: string
              memory:
                description: |-
                  GPU memory for each GPU container, all of its processes together, such as 8Gi. It needs a unit and is rounded
                  up to whole GiB. Each CUDA process spends up to about 0.6 GiB of it on its context.
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: "must be a number above zero with a unit, at most 16Ti: write 8Gi, 1.5Gi, 1536Mi or 8G (not 8, 8GB, 8GiB or 8gi)"
                  rule: >-
                    type(self) == string &&
                    self.matches('^[0-9]{1,12}([.][0-9]{1,9})?(Ki|Mi|Gi|Ti|k|M|G|T)$') && self.matches('[1-9]') &&
                    !quantity(self).isGreaterThan(quantity('16Ti'))
              memoryPerProcess:
                description: >-
                  A hard limit for each CUDA process, such as 4Gi. Left out, any one process may
                  take all of `memory`.
                nullable: true
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: "must be a number above zero with a unit, at most 16Ti: write 8Gi, 1.5Gi, 1536Mi or 8G (not 8, 8GB, 8GiB or 8gi)"
                  rule: >-
                    type(self) == string &&
                    self.matches('^[0-9]{1,12}([.][0-9]{1,9})?(Ki|Mi|Gi|Ti|k|M|G|T)$') && self.matches('[1-9]') &&
                    !quantity(self).isGreaterThan(quantity('16Ti'))
              placement:
                description: |-
                  Pack fills the fullest GPU that has room. Spread puts the share's pods on different GPUs where possible.
                  SameGpu puts them all on one physical GPU. Left out: Pack.
                enum:
                - Pack
                - Spread
                - SameGpu
                - null
                nullable: true
                type: string
              pythonSpawn:
                description: |-
                  How Python starts child processes. A forked child cannot use CUDA once its parent has. Auto repairs a child
                  that needs the GPU, and may do so ahead of need. Strict is as Auto, but never repairs on a guess. Always makes
                  spawn the default. Never leaves Python alone. Left out: Auto.
                enum:
                - Auto
                - Always
                - Never
                - Strict
                - null
                nullable: true
                type: string
              shmSize:
                description: |-
                  The size of the pod's private /dev/shm, such as 2Gi, unless the pod mounts its own. What is stored there counts
                  as the container's host memory. Left out, the chart's default applies.
                nullable: true
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: "must be a number above zero with a unit, at most 16Ti: write 8Gi, 1.5Gi, 1536Mi or 8G (not 8, 8GB, 8GiB or 8gi)"
                  rule: >-
                    type(self) == string &&
                    self.matches('^[0-9]{1,12}([.][0-9]{1,9})?(Ki|Mi|Gi|Ti|k|M|G|T)$') && self.matches('[1-9]') &&
                    !quantity(self).isGreaterThan(quantity('16Ti'))
            required:
            - memory
            type: object
            x-kubernetes-validations:
            - fieldPath: .memoryPerProcess
              message: "must not be more than memory, which is the limit of the whole container: lower it or raise memory"
              rule: "!has(self.memory) || !has(self.memoryPerProcess) || type(self.memory) != string || type(self.memoryPerProcess) != string || !isQuantity(self.memory) || !isQuantity(self.memoryPerProcess) || !quantity(self.memoryPerProcess).isGreaterThan(quantity(self.memory))"
          status:
            description: >-
              Which pods are on which GPU, why any is waiting or refused, and how much room
              is left.
            nullable: true
            properties:
              blockedWorkloads:
                description: >-
                  Up to 10 workloads whose pods of this share are refused, or whose rolling
                  update cannot finish.
                items:
                  properties:
                    kind:
                      description: The workload's kind, such as Deployment. A CronJob appears as its Jobs.
                      type: string
                    message:
                      description: The cause in full, and its cure.
                      type: string
                    name:
                      description: The workload's name.
                      type: string
                    reason:
                      description: |-
                        PodsRefused, RolloutStuck or QuotaExceeded. AwaitingRetry: the cause has gone, and the workload's controller
                        has not tried again yet.
                      type: string
                  required:
                  - kind
                  - message
                  - name
                  - reason
                  type: object
                type: array
              conditions:
                default: []
                description: |-
                  Ready is true when no pod of the share is refused, waiting, on an unhealthy GPU, outside MPS or under an unsafe
                  compute cap, and a GPU could take one.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              isolatedGpus:
                description: "For a share with isolation: the GPUs that the namespace's shares keep from others."
                nullable: true
                properties:
                  hard:
                    description: The most that they may keep. Absent if there is no limit.
                    format: uint32
                    minimum: 0.0
                    nullable: true
                    type: integer
                  used:
                    description: How many they keep now.
                    format: uint32
                    minimum: 0.0
                    type: integer
                required:
                - used
                type: object
              largestFreeGib:
                description: |-
                  The most memory that a new pod of the share could get on one GPU now, whatever the quota. It leaves out GPUs
                  that are unhealthy, cordoned or kept for others, and those that the share's settings rule out.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
              largestPossibleGib:
                description: |-
                  The most memory that a GPU of a model that the share allows could give if it were empty. It leaves out GPUs
                  that are cordoned or reserved for another namespace.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
              observedGeneration:
                description: The generation of the spec that this status describes.
                format: int64
                nullable: true
                type: integer
              outdatedPods:
                default: 0
                description: >-
                  The number of pods that were admitted with older settings. They keep those
                  until they are replaced.
                format: uint32
                minimum: 0.0
                type: integer
              pods:
                description: >-
                  The GPU containers of up to 50 running pods, those in trouble first. `kubectl
                  gpushare top` lists them all.
                items:
                  properties:
                    busyPercent:
                      description: |-
                        The part of the last ten seconds in which the container had work on the GPU, rounded. It is as old as usedMib,
                        and absent if it is not measured.
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    computeBurst:
                      description: True when that cap holds only while a neighbour is busy.
                      type: boolean
                    computeLimitMessage:
                      description: Why the cap is not the one that was asked for, or is not known to be safe.
                      nullable: true
                      type: string
                    computeLimitPercent:
                      description: The cap in force on each process's streaming multiprocessors.
                      format: uint32
                      minimum: 0.0
                      nullable: true
                      type: integer
                    computeLimitSafety:
                      description: "Whether cuBLAS gives right answers under that cap on this GPU: Safe, Untested or Unsafe."
                      enum:
                      - Safe
                      - Untested
                      - Unsafe
                      - null
                      nullable: true
                      type: string
                    container:
                      description: The GPU container's name. A pod with several has an entry for each.
                      type: string
                    gpu:
                      description: The UUID of the GPU that the kubelet gave the container.
                      type: string
                    limitGib:
                      description: The container's share of the GPU's memory.
                      format: uint32
                      minimum: 0.0
                      type: integer
                    model:
                      description: The GPU's model.
                      type: string
                    mps:
                      description: "Attached: every CUDA process goes through MPS. Outside: at least one does not. Idle: there is none."
                      enum:
                      - Idle
                      - Attached
                      - Outside
                      type: string
                    name:
                      description: The pod's name.
                      type: string
                    node:
                      description: The node's name.
                      type: string
                    outdated:
                      description: True when the pod was admitted with older settings.
                      type: boolean
                    peakMib:
                      description: The most GPU memory that the container was seen to use, rounded.
                      format: uint64
                      minimum: 0.0
                      type: integer
                    problem:
                      description: What is wrong with the container or its GPU.
                      nullable: true
                      type: string
                    usedMib:
                      description: |-
                        The GPU memory in use by all of the container's processes, rounded. It is up to half a minute old, and
                        minutes in a large cluster.
                      format: uint64
                      minimum: 0.0
                      type: integer
                  required:
                  - container
                  - gpu
                  - limitGib
                  - model
                  - mps
                  - name
                  - node
                  - peakMib
                  - usedMib
                  type: object
                type: array
              quota:
                description: >-
                  The namespace's ResourceQuota that has the least GPU memory left. Quotas with
                  scopes are left out.
                nullable: true
                properties:
                  hardGib:
                    description: The most that they may ask for.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  name:
                    description: The ResourceQuota's name.
                    type: string
                  usedGib:
                    description: What all pods of the namespace ask for.
                    format: uint32
                    minimum: 0.0
                    type: integer
                required:
                - hardGib
                - name
                - usedGib
                type: object
              roomForPods:
                description: |-
                  How many more pods of the share fit on the GPUs and in the quota now. Room on the GPUs is rounded down to 10,
                  20, 50 or 100 pods. Other shares may take the same room. It is a few seconds old, and minutes in a large cluster.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
              roomLimitedBy:
                description: "What limits roomForPods: Gpus, Quota or IsolatedGpus."
                enum:
                - Gpus
                - Quota
                - IsolatedGpus
                - null
                nullable: true
                type: string
              runningPods:
                default: 0
                description: The number of pods whose GPU containers have started.
                format: uint32
                minimum: 0.0
                type: integer
              summary:
                description: >-
                  The first few running pods at a glance, each with its node and the index of its
                  GPU there.
                type: string
              waiting:
                description: Up to 50 waiting pods.
                items:
                  properties:
                    message:
                      description: The cause in full.
                      type: string
                    name:
                      description: The pod's name.
                      type: string
                    node:
                      description: The node, once the pod has one.
                      nullable: true
                      type: string
                    reason:
                      description: >-
                        The cause in one word, from the scheduler or the kubelet, such as Unschedulable
                        or ImagePullBackOff.
                      type: string
                  required:
                  - name
                  - reason
                  type: object
                type: array
              waitingPods:
                default: 0
                description: The number of pods that wait for a GPU or for a container to start.
                format: uint32
                minimum: 0.0
                type: integer
            type: object
        required:
        - spec
        title: GpuShare
        type: object
        x-kubernetes-validations:
        - message: >-
            metadata.name must have at most 63 characters, because pods name their share in
            a label
          rule: size(self.metadata.name) <= 63
    served: true
    storage: true
    subresources:
      status: {}
