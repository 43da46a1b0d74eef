package plugin

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"connectguard/driver"
	"connectguard/hook"
	"connectguard/internal/taskconfig"
	"connectguard/internal/text"
	"connectguard/plugin/internal/pb"
)

func (*driverServer) TaskConfigSchema(context.Context, *pb.TaskConfigSchemaRequest) (*pb.TaskConfigSchemaResponse, error) {
	return &pb.TaskConfigSchemaResponse{Spec: specProto(taskconfig.Schema())}, nil
}

func (*driverServer) Capabilities(context.Context, *pb.CapabilitiesRequest) (*pb.CapabilitiesResponse, error) {
	return &pb.CapabilitiesResponse{Capabilities: &pb.DriverCapabilities{
		SendSignals:           true,
		FsIsolation:           pb.FSIsolation_FS_IMAGE, // so a job's paths are as with Docker: /alloc, /local and /secrets
		NetworkIsolationModes: []pb.NetworkIsolationMode{pb.NetworkIsolationMode_NETWORK_HOST, pb.NetworkIsolationMode_NETWORK_GROUP},
	}}, nil
}

func (s *driverServer) StartTask(ctx context.Context, request *pb.StartTaskRequest) (*pb.StartTaskResponse, error) {
	task := taskOf(request.GetTask())
	var err error
	if task.Config, err = decodeBlock(request.GetTask().GetMsgpackDriverConfig(), taskconfig.Schema()); err != nil {
		return nil, taskError(err)
	}
	handle, err := s.driver.StartTask(ctx, task)
	if err != nil {
		return nil, taskError(err)
	}
	return &pb.StartTaskResponse{Handle: &pb.TaskHandle{
		Version: handle.Version, DriverState: handle.State, Config: request.GetTask(), State: pb.TaskState_TASK_RUNNING,
	}}, nil
}

func (s *driverServer) RecoverTask(_ context.Context, request *pb.RecoverTaskRequest) (*pb.RecoverTaskResponse, error) {
	handle := request.GetHandle()
	err := s.driver.RecoverTask(taskOf(handle.GetConfig()), driver.Handle{Version: handle.GetVersion(), State: handle.GetDriverState()})
	return &pb.RecoverTaskResponse{}, taskError(err)
}

func (s *driverServer) WaitTask(ctx context.Context, request *pb.WaitTaskRequest) (*pb.WaitTaskResponse, error) {
	exit, err := s.driver.WaitTask(ctx, request.GetTaskId())
	if err != nil {
		return nil, taskError(err)
	}
	response := &pb.WaitTaskResponse{Result: &pb.ExitResult{ExitCode: int32(exit.Code), Signal: int32(exit.Signal), OomKilled: exit.OOMKilled}}
	switch {
	case exit.OOMKilled:
		response.Err = "OOM Killed" // as the Docker driver says it; Nomad shows nothing for the flag alone
	case exit.Lost:
		response.Err = "connectguard: Envoy has exited, and its status is lost, as the process that held it was killed"
	}
	return response, nil
}

func (s *driverServer) SignalTask(_ context.Context, request *pb.SignalTaskRequest) (*pb.SignalTaskResponse, error) {
	return &pb.SignalTaskResponse{}, taskError(s.driver.SignalTask(request.GetTaskId(), request.GetSignal()))
}

func (s *driverServer) StopTask(ctx context.Context, request *pb.StopTaskRequest) (*pb.StopTaskResponse, error) {
	return &pb.StopTaskResponse{}, taskError(s.driver.StopTask(ctx, request.GetTaskId(), request.GetSignal(), request.GetTimeout().AsDuration()))
}

func (s *driverServer) DestroyTask(_ context.Context, request *pb.DestroyTaskRequest) (*pb.DestroyTaskResponse, error) {
	return &pb.DestroyTaskResponse{}, taskError(s.driver.DestroyTask(request.GetTaskId(), request.GetForce()))
}

func (s *driverServer) TaskStats(request *pb.TaskStatsRequest, stream pb.Driver_TaskStatsServer) error {
	return taskError(s.driver.TaskStats(stream.Context(), request.GetTaskId(), request.GetCollectionInterval().AsDuration(), func(stats driver.Stats) error {
		return stream.Send(&pb.TaskStatsResponse{Stats: &pb.TaskStats{
			Timestamp: timestamppb.New(stats.Time),
			AggResourceUsage: &pb.TaskResourceUsage{
				Cpu: &pb.CPUUsage{
					Percent: stats.Percent, UserMode: stats.UserPercent, SystemMode: stats.SystemPercent, TotalTicks: stats.MHz,
					MeasuredFields: []pb.CPUUsage_Fields{pb.CPUUsage_SYSTEM_MODE, pb.CPUUsage_USER_MODE, pb.CPUUsage_PERCENT},
				},
				Memory: &pb.MemoryUsage{
					Rss: stats.RSS, Cache: stats.Cache, Usage: stats.Memory,
					MeasuredFields: []pb.MemoryUsage_Fields{pb.MemoryUsage_RSS, pb.MemoryUsage_CACHE, pb.MemoryUsage_USAGE},
				},
			},
		}})
	}))
}

// taskError lets the restart policy apply to a passing refusal. Any other error
// of StartTask fails the task, so that Nomad looks for another node.
func taskError(err error) error {
	if err == nil {
		return nil
	}
	refusal, refused := errors.AsType[*hook.Refusal](err)
	if !refused {
		return status.Error(codes.FailedPrecondition, "connectguard: "+text.Line(err.Error()))
	}
	failure := status.New(codes.FailedPrecondition, text.Line(refusal.Message))
	if detailed, err := failure.WithDetails(&pb.RecoverableError{Recoverable: refusal.Passing}); err == nil {
		failure = detailed
	}
	return failure.Err()
}
