<mujoco model="trial">
  <compiler angle="radian"/>
  <!-- LIBERO's solver settings. -->
  <option cone="elliptic" impratio="20"/>
  <default>
    <geom type="box" solref="0.01 1"/>
    <default class="link">
      <joint armature="0.5" damping="0.1"/>
      <geom type="sphere" size="0.06" mass="2" contype="0" conaffinity="0"/>
    </default>
    <default class="finger">
      <joint type="slide" axis="0 1 0" armature="1" damping="100"/>
      <geom size="0.01 0.004 0.015" friction="2" mass="0.05"/>
      <position kp="1000" forcerange="-20 20"/>
    </default>
  </default>
  <asset>
    <mesh name="wedge" scale="0.03 0.03 0.03"
      vertex="-1 -1 0  1 -1 0  1 1 0  -1 1 0  0 -1 1  0 1 1"/>
  </asset>
  <worldbody>
    <body name="base">
      <body pos="0 0 0.333" childclass="link"><joint name="arm1"/><geom/>
      <body quat="1 -1 0 0"><joint name="arm2"/><geom/>
      <body pos="0 -0.316 0" quat="1 1 0 0"><joint name="arm3"/><geom/>
      <body pos="0.0825 0 0" quat="1 1 0 0"><joint name="arm4"/><geom/>
      <body pos="-0.0825 0.384 0" quat="1 -1 0 0"><joint name="arm5"/><geom/>
      <body quat="1 1 0 0"><joint name="arm6"/><geom/>
      <body pos="0.088 0 0" quat="1 1 0 0"><joint name="arm7"/><geom/>
        <site name="grip" pos="0 0 0.2"/>
        <body pos="0 0 0.2" childclass="finger">
          <joint name="left"/><geom pos="0 0.004 0"/>
        </body>
        <body pos="0 0 0.2" childclass="finger">
          <joint name="right"/><geom pos="0 -0.004 0"/>
        </body>
      </body></body></body></body></body></body></body>
    </body>
    <body name="table" pos="0.5 0 -0.05"><geom size="0.4 0.4 0.05"/></body>
    <body><freejoint name="block"/><geom size="0.02 0.02 0.02"/></body>
    <body pos="0.6 0.2 0.025"><freejoint/><geom size="0.05 0.05 0.02"/></body>
    <body pos="0.6 0.2 0.07"><freejoint/><geom size="0.02 0.03 0.02"/></body>
    <body pos="0.6 -0.2 0.005"><freejoint/><geom type="mesh" mesh="wedge"/></body>
  </worldbody>
  <actuator>
    <motor joint="arm1"/><motor joint="arm2"/><motor joint="arm3"/>
    <motor joint="arm4"/><motor joint="arm5"/><motor joint="arm6"/>
    <motor joint="arm7"/>
    <position joint="left" class="finger"/>
    <position joint="right" class="finger"/>
  </actuator>
</mujoco>
